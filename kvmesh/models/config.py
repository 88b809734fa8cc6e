"""Reading config.json, with errors that name the key."""

from typing import Any, TypeVar

from kvmesh.errors import StartupError
from kvmesh.shapes import ITEM_BYTES, Rotary

T = TypeVar("T")


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, default, (int, float), "number"))

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, default, (int,), "integer"))

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, default, not default)

    def choice(self, key: str, default: T, *others: T) -> T:
        """Refuse any other value: it would be run approximately, or wrongly."""
        value: T = self._values.get(key, default)
        if value != default and value not in others:
            supported = ", ".join(map(repr, (default, *others)))
            raise StartupError(
                f"config.json has {key}={value!r}, which is not supported; "
                f"use a model with {supported}"
            )
        return value

    def stored_dtype(self) -> str:
        named = self._values.get("dtype", self._values.get("torch_dtype"))
        return named if named in ITEM_BYTES else "float32"

    def rotary(self) -> Rotary:
        """Older configs keep theta at the top level and the rest in `rope_scaling`."""
        nested = self._values.get("rope_scaling") or self._values.get("rope_parameters") or {}
        if not isinstance(nested, dict):
            raise StartupError(f"config.json has {nested!r} for its rotary scaling; use an object")
        rope = Config({**self._values, "rope_type": nested.get("type"), **nested})
        rope.choice("partial_rotary_factor", 1.0)
        kind = rope.choice("rope_type", "default", "linear", "llama3")
        theta = rope.number("rope_theta", 10000)
        if kind == "default":
            return Rotary(theta)
        if kind == "linear":
            return Rotary(theta, kind, rope.number("factor"))
        factors = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        factor, low, high = factors
        return Rotary(
            theta, kind, factor, low, high, rope.count("original_max_position_embeddings")
        )

    def _positive(self, key: str, default: float | None, kinds: tuple[type, ...], noun: str) -> Any:
        value = self._values.get(key, default)
        if (value is not default and type(value) not in kinds) or value is None or not value > 0:
            raise StartupError(f"config.json has {key}={value!r}; it must be a positive {noun}")
        return value
