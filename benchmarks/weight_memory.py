"""What each rank's weights take, by layout: python -m benchmarks.weight_memory

A rank's resident memory once it is ready, less that of a rank whose model is next to nothing.
"""

import tempfile

import psutil

from tests.support.processes import Worker
from tests.support.tiny import SMOL, save_llama


def resident(model, tp, pp):
    with Worker("decode", model, "--tp", tp, "--pp", pp) as worker:
        worker.wait_for(lambda: "is ready" in worker.log)
        return [
            rank.memory_info().rss for rank in (psutil.Process(worker.popen.pid), *worker.family())
        ]


def main():
    with tempfile.TemporaryDirectory() as folder:
        save_llama(folder)
        resident(folder, 1, 1)  # so that no measured rank has to compile
        first, other = resident(folder, 2, 1)
    for tp, pp in (1, 1), (1, 2), (3, 1), (3, 2):
        sizes = [
            size - (other if rank else first) for rank, size in enumerate(resident(SMOL, tp, pp))
        ]
        print(f"tp={tp} pp={pp}: {', '.join(f'{size / 1e6:.0f}' for size in sizes)} MB")


if __name__ == "__main__":
    main()
