"""The model families: for each, how its config maps to a shape, and what its weights are called."""

from collections.abc import Callable
from dataclasses import dataclass

from kvmesh.checkpoint import Checkpoint
from kvmesh.errors import StartupError
from kvmesh.models.config import Config
from kvmesh.shapes import ModelShape


@dataclass(frozen=True)
class Family:
    architecture: str
    describe: Callable[[Config], ModelShape]
    weights: dict[str, tuple[str, ...]]  # the decoder's name -> the modules that are stacked in it


def _llama(config: Config) -> ModelShape:
    config.choice("hidden_act", "silu", "swish")
    config.choice("rope_interleaved", False)
    hidden_size, heads = config.count("hidden_size", 4096), config.count("num_attention_heads", 32)
    return ModelShape(
        family="llama",
        vocab_size=config.count("vocab_size", 32000),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size", 11008),
        layers=config.count("num_hidden_layers", 32),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=config.count("head_dim", hidden_size // heads),
        max_positions=config.count("max_position_embeddings", 2048),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rotary=config.rotary(),
        tied=config.flag("tie_word_embeddings"),
        attention_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        stored_dtype=config.stored_dtype(),
    )


_LLAMA_WEIGHTS = {
    "embedding": ("model.embed_tokens",),
    "attention_norm": ("model.layers.{}.input_layernorm",),
    "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "attention_out": ("model.layers.{}.self_attn.o_proj",),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "mlp_in": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "mlp_out": ("model.layers.{}.mlp.down_proj",),
    "final_norm": ("model.norm",),
    "head": ("lm_head",),
}

FAMILIES = {"llama": Family("LlamaForCausalLM", _llama, _LLAMA_WEIGHTS)}


def describe(checkpoint: Checkpoint) -> ModelShape:
    values = checkpoint.read_json("config.json")
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has model_type {model_type!r}, which is not supported; "
            f"use a model of type {', '.join(FAMILIES)}"
        )
    if values.get("quantization_config"):
        raise StartupError(
            f"{checkpoint.name} has a quantization_config, which is not supported; "
            "use its 16-bit or 32-bit weights"
        )
    family, config = FAMILIES[model_type], Config(values)
    config.choice("architectures", [family.architecture], [])
    shape = family.describe(config)
    if shape.heads % shape.kv_heads or shape.head_size % 2:
        raise StartupError(
            f"config.json has {shape.heads} heads of size {shape.head_size} and {shape.kv_heads} "
            "KV heads; the size must be even, and the KV heads must divide the heads"
        )
    return shape
