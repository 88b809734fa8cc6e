"""Where tensors come from: safetensors files, or a seeded generator."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvmesh.checkpoint import Checkpoint
from kvmesh.errors import StartupError, first_line

_INDEX = "model.safetensors.index.json"
_FLOATS = ("F32", "F16", "BF16")


class Source(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        """Part of the tensor that should have this shape."""


class Safetensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        # As in transformers, a single file comes first. An index overrules the shards' own lists.
        if checkpoint.has(_INDEX) and not checkpoint.has("model.safetensors"):
            self._files = checkpoint.read_json(_INDEX).get("weight_map") or {}
            for file in sorted(set(self._files.values())):
                checkpoint.fetch(file)
        else:
            with self._open(checkpoint.fetch("model.safetensors")) as tensors:
                self._files = dict.fromkeys(tensors.keys(), "model.safetensors")

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        model, cure = self._checkpoint.name, "check that config.json belongs to these weights"
        if name not in self._files:
            raise StartupError(f"{model} has no tensor {name}; {cure}")
        # Opened for each tensor, so that the mapped pages do not pile up in this process.
        with self._open(self._checkpoint.fetch(self._files[name])) as tensors:
            try:
                stored = tensors.get_slice(name)
            except SafetensorError:
                raise StartupError(f"{self._files[name]} lacks {name}; restore it") from None
            if tuple(stored.get_shape()) != shape:
                raise StartupError(f"{name} is {stored.get_shape()}, not {list(shape)}; {cure}")
            if stored.get_dtype() not in _FLOATS:
                raise StartupError(f"{name} is {stored.get_dtype()}; use {', '.join(_FLOATS)}")
            return stored[part]

    def _open(self, path: Path) -> safe_open:
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path} ({first_line(error)}); restore it") from None


class Dummy:
    """Random weights that are the same in every process and under every layout."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        whole = torch.empty(shape, dtype=self._dtype, device=self._device)
        if len(shape) == 2:
            spread = (3 / shape[1]) ** 0.5  # keeps activations near unit size
            return whole.uniform_(-spread, spread, generator=generator)[part]
        centre = 0.0 if name.endswith(".bias") else 1.0
        return whole.uniform_(centre - 0.1, centre + 0.1, generator=generator)[part]
