"""Decode and prefill rates of one rank with dummy weights: python -m benchmarks.offline 1b"""

import json
import sys
import tempfile
import time
from pathlib import Path

import kvmesh
from tests.support.tiny import LLAMA, prompts

SHAPES = {
    "toy": LLAMA,
    "1b": {  # Llama-3.2-1B
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
}


def seconds(llm, batch, max_tokens):
    """The best of three runs."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        llm.generate(batch, max_tokens=max_tokens, temperature=0, ignore_eos=True, progress=False)
        times.append(time.perf_counter() - began)
    return min(times)


def main(size):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", **SHAPES[size]}))
        settings = {"max_num_seqs": 64, "kv_blocks": 2048, "no_enable_prefix_caching": True}
        with kvmesh.LLM(folder, load_format="dummy", **settings) as llm:
            single = 128 / seconds(llm, prompts([32]), 128)
            batch = 64 * 128 / seconds(llm, prompts([32] * 64), 128)
            prefill = 4000 / seconds(llm, prompts([4000]), 1)
    print(
        f"{size}: {single:.0f} tok/s alone, {batch:.0f} in a batch of 64, {prefill:.0f} in prefill"
    )


if __name__ == "__main__":
    main(sys.argv[1])
