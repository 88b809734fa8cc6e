"""Train a small LLaDA to limit a signal's slope: python -m benchmarks.limiter FOLDER

The prompt is random digits. Each digit of the answer is the prompt's, but at most SLOPE away from
the answer's last one. So some digits can be told at once, and others only from their neighbours.
"""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support import diffusion

DIGITS, SLOPE, BLOCK = 32, 3, 16
SEPARATOR, ZERO = 1, 3  # token ids
STEPS, BATCH = 800, 24


def problems(count, generator):
    """Prompts and their answers."""
    signal = torch.randint(ZERO, ZERO + 10, (count, DIGITS), generator=generator)
    limited = signal.clone()
    for i in range(1, DIGITS):
        limited[:, i].clamp_(limited[:, i - 1] - SLOPE, limited[:, i - 1] + SLOPE)
    return F.pad(signal, (0, 1), value=SEPARATOR), limited


def train(folder):
    """LLaDA's objective: mask a random share of the answer, and predict what was masked."""
    generator, began = torch.manual_seed(0), time.perf_counter()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 4}
    model = diffusion.stand_in("llada", vocab_size=ZERO + 10, initializer_range=0.1, **sizes)
    matrices = {w for w in model.model.layers.parameters() if w.dim() == 2}
    optimizers = {
        torch.optim.Muon([w for w in model.parameters() if w in matrices]): 0.02,
        torch.optim.AdamW([w for w in model.parameters() if w not in matrices]): 0.01,
    }
    everything = torch.zeros(1, 1, 2 * DIGITS + 1, 2 * DIGITS + 1)
    for step in range(1, STEPS + 1):
        prompts, answers = problems(BATCH, generator)
        masked = torch.rand(answers.shape) < 1.3 * torch.rand(BATCH, 1).sqrt()
        tokens = torch.cat([prompts, answers.masked_fill(masked, diffusion.MASK)], 1)
        logits = model(tokens, everything, logits_to_keep=DIGITS, use_cache=False).logits
        loss = F.cross_entropy(logits[masked], answers[masked])
        model.zero_grad()
        loss.backward()
        for optimizer, rate in optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * min(step / 20, 1, 1.5 * (1 - step / STEPS))
            optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.4f}, {time.perf_counter() - began:.0f} s", flush=True)
    diffusion.publish("llada", model, folder)
    model.save_pretrained(folder / "as-llama")  # for the baseline


if __name__ == "__main__":
    train(Path(sys.argv[1]))
