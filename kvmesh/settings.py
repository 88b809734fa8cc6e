"""Every setting, declared once. Its flag, its variable and docs/settings.md derive from it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from kvmesh.errors import StartupError
from kvmesh.network import listen, split_address
from kvmesh.shapes import ITEM_BYTES, Layout


@dataclass(frozen=True)
class Rule:
    help: str
    low: float | None = None
    high: float | None = None
    choices: tuple[str, ...] = ()
    alias: str = ""  # vLLM's name for it
    per_pool: bool = False  # `serve` also takes --prefill-NAME and --decode-NAME


def setting(default: Any, help: str, **rule: Any) -> Any:
    return dataclasses.field(default=default, metadata={"rule": Rule(help, **rule)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_value(name: str, rule: Rule, value: Any) -> None:
    if value is None:
        return
    if rule.choices and value not in rule.choices:
        raise StartupError(f"{flag(name)} cannot be {value!r}; use {', '.join(rule.choices)}")
    if rule.low is not None and not rule.low <= value <= (rule.high or 2**31 - 1):
        span = f"from {rule.low} to {rule.high or 2**31 - 1}"
        raise StartupError(f"{flag(name)} cannot be {value}; use a value {span}")


def _device() -> Any:
    choices = "auto", "cpu", "cuda"
    return setting("auto", "Where to run; auto takes a GPU if there is one.", choices=choices)


def _transport() -> Any:
    text = "How KV moves. auto is NCCL on GPUs and Gloo on CPUs, or gRPC if that link fails."
    return setting("auto", text, choices=("auto", "nccl", "gloo", "grpc"))


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_value(field.name, field.metadata["rule"], getattr(self, field.name))


@dataclass(frozen=True)
class HubSettings(Settings):
    revision: str | None = setting(None, "A branch, tag or commit of the model on the Hub.")


@dataclass(frozen=True)
class TextSettings(Settings):
    tokenizer: str | None = setting(None, "Take the tokenizer of this Hub name or folder.")
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    trust_remote_code: bool = setting(
        False, "Run the tokenizer's own Python code. A model's code never runs."
    )


@dataclass(frozen=True)
class EngineSettings(Settings):
    device: str = _device()
    dtype: str = setting(
        "auto",
        "Type of the weights and the KV cache. auto is float32 on a CPU, where 16-bit weights "
        "stay 16-bit in memory, and the checkpoint's 16-bit type on a GPU.",
        choices=("auto", *ITEM_BYTES),
    )
    load_format: str = setting(
        "auto", "dummy makes random weights from the config alone.", choices=("auto", "dummy")
    )
    kernels: str = setting(
        "auto",
        "Back end; auto follows the device, and reference is plain torch, for debugging.",
        choices=("auto", "cpu", "gpu", "reference"),
    )
    deterministic: bool = setting(
        False, "Insist on results that do not depend on batching. A CPU always gives them."
    )
    tp: int = setting(
        1, "Tensor-parallel ranks.", low=1, alias="tensor_parallel_size", per_pool=True
    )
    pp: int = setting(1, "Pipeline stages.", low=1, alias="pipeline_parallel_size", per_pool=True)
    micro_batch_size: int | None = setting(
        None, "Most sequences in one step. By default they are spread over the stages.", low=1
    )
    block_size: int = setting(16, "Tokens in a KV block.", low=1, high=1024)
    kv_blocks: int | None = setting(
        None,
        "Blocks in the KV cache, of which one is reserved. By default, sized from free memory.",
        low=2,
        alias="num_gpu_blocks_override",
        per_pool=True,
    )
    max_model_len: int | None = setting(
        None, "Longest context, prompt and output. By default, the model's.", low=2, per_pool=True
    )
    max_num_seqs: int = setting(256, "Most requests running at once.", low=1, per_pool=True)
    max_num_batched_tokens: int | None = setting(
        None,
        "Most tokens in one step. By default 512 on a CPU and 4096 on a GPU.",
        low=1,
        per_pool=True,
    )
    max_local_prefill_tokens: int | None = setting(
        None,
        "Most prompt tokens in a step while streams are live. By default 32 on a CPU, 512 on a GPU.",
        low=1,
    )
    no_enable_prefix_caching: bool = setting(False, "Keep no KV once its request has ended.")
    gpu_memory_utilization: float = setting(
        0.9, "Share of each GPU's memory to use.", low=0.01, high=1, per_pool=True
    )
    first_gpu: int = setting(0, "Index of the first visible GPU to use.", low=0)
    cpu_memory_gib: float | None = setting(
        None, "Memory for each CPU rank. By default, its share of what is free.", low=0.001
    )
    threads: int | None = setting(
        None, "Threads for each CPU rank. By default, its share of the cores.", low=1, per_pool=True
    )

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.pp)


@dataclass(frozen=True)
class LinkSettings(Settings):
    transport: str = _transport()
    max_links: int | None = setting(
        None, "Most open links of each rank. By default 16, or what `serve` needs.", low=0
    )


@dataclass(frozen=True)
class WorkerSettings(Settings):
    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int | None = setting(
        None, "gRPC port. By default 50061 for prefill and 50071 for decode.", low=1, high=65535
    )
    metrics_port: int = setting(0, "Port of /metrics; 0 takes a free one.", low=0, high=65535)


@dataclass(frozen=True)
class RouterSettings(Settings):
    host: str = setting("127.0.0.1", "Address to listen on.")
    http_port: int = setting(8000, "Port of the OpenAI API.", low=1, high=65535, alias="port")
    grpc_port: int = setting(50051, "Port of the gRPC API.", low=1, high=65535)
    served_model_name: str | None = setting(None, "The model's name in the API. By default MODEL.")
    remote_prefill_min_tokens: int = setting(
        32, "Fewer uncached tokens are prefilled in place; 0 always hands off.", low=0
    )
    placement: str = setting(
        "cache-aware",
        "How to choose a decode worker; round-robin is a baseline for benchmarks.",
        choices=("cache-aware", "round-robin"),
    )

    def check_ports(self) -> None:
        """Before anything slow is done."""
        with listen(self.host, self.http_port, "--http-port"):
            listen(self.host, self.grpc_port, "--grpc-port").close()


@dataclass(frozen=True)
class DiscoverySettings(Settings):
    prefill_workers: str = setting(
        "", "HOST:PORT of prefill workers, with commas. A DNS name may stand for many."
    )
    decode_workers: str = setting(
        "127.0.0.1:50071", "HOST:PORT of decode workers, in the same way."
    )
    wait_for_workers: bool = setting(False, "Serve only once every worker has been ready.")

    def roles(self) -> dict[str, str]:
        """By address."""
        roles = {}
        for role, listed in ("prefill", self.prefill_workers), ("decode", self.decode_workers):
            for address in filter(None, map(str.strip, listed.split(","))):
                try:
                    split_address(address)
                except ValueError as error:
                    raise StartupError(f"--{role}-workers: {error}; write 10.0.0.5:50071") from None
                roles[address] = role
        if "decode" not in roles.values():
            raise StartupError("--decode-workers is empty; list at least one HOST:PORT")
        return roles


@dataclass(frozen=True)
class MeshSettings(Settings):
    prefill: int | None = setting(
        None, "Prefill replicas; 0 is colocated. By default 1, or 0 on a single GPU.", low=0
    )
    decode: int = setting(1, "Decode replicas.", low=1)


@dataclass(frozen=True)
class ClientSettings(Settings):
    target: str = setting("127.0.0.1:50051", "HOST:PORT of the router's gRPC API.")


@dataclass(frozen=True)
class AnswerSettings(Settings):
    max_tokens: int = setting(256, "Most tokens in an answer.")
    temperature: float | None = setting(None, "0 is greedy. By default 1.")
    top_k: int | None = setting(None, "Sample from this many of the likeliest tokens.")
    top_p: float | None = setting(None, "Sample from the likeliest tokens that hold this share.")
    min_p: float | None = setting(None, "Drop tokens under this fraction of the likeliest.")
    seed: int | None = setting(None, "One seed gives one answer.")


@dataclass(frozen=True)
class DoctorSettings(Settings):
    device: str = _device()
    transport: str = _transport()
