"""Multi-turn chats over four decode workers, by placement: python -m benchmarks.chats

It counts tokens and requests rather than time, so a tiny model serves.
"""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import scrape, serve
from tests.support.tiny import prompts, save_llama

CHATS = 32
TURNS = 8
AT_ONCE = 8
# In tokens. All chats together fill 1,032 blocks.
SYSTEM = 128
QUESTION = 48
ANSWER = 16
BLOCKS = 350


def run(model, prefill, placement):
    """The prompt tokens computed, and the busiest decode worker's share against the mean."""
    flags = "--prefill", prefill, "--decode", 4, "--kv-blocks", BLOCKS, "--placement", placement
    with serve(model, *flags, placing=()) as mesh:
        chats = [prompts([SYSTEM])[0] for _ in range(CHATS)]

        def take_turn(chat, question):
            chat += question
            chat += mesh.generate(chat, ANSWER, cache_salt="")[0]

        with ThreadPoolExecutor(AT_ONCE) as pool:
            for turn in range(1, TURNS + 1):
                random.Random(turn).shuffle(chats)
                list(pool.map(take_turn, chats, prompts([QUESTION] * CHATS, seed=turn)))
        workers = mesh.workers("decode")
        loads = [scrape(w.metrics_url)["kvmesh_tokens_generated_total"] for w in workers]
        return mesh.metric(None, "prompt_tokens_computed_total"), max(loads) * 4 / sum(loads)


def main():
    with tempfile.TemporaryDirectory() as folder:
        save_llama(folder)
        for prefill in 0, 1:
            for placement in "round-robin", "cache-aware":
                computed, skew = run(folder, prefill, placement)
                print(
                    f"{prefill} prefill, {placement}: {computed:.0f} prompt tokens computed; "
                    f"the busiest worker has {skew:.2f} times the mean load"
                )


if __name__ == "__main__":
    main()
