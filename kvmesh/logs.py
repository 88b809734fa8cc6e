"""One log format for every process of a mesh."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("kvmesh")


def log_to_stderr(name: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(f"%(asctime)s [{name}] %(message)s", "%H:%M:%S"))
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


def with_progress(items: Sequence[T], doing: str) -> Iterator[T]:
    """Log every few seconds, in whole lines, since several processes share the terminal."""
    log.info("%s", doing)
    shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - shown > 2:
            log.info("%s: %d%%", doing, 100 * done // len(items))
            shown = time.monotonic()
        yield item
