"""`make gpu-check`: every check that needs a GPU, offline, with the Python that runs this.

That Python needs torch, triton and transformers. Smaller packages that it lacks are taken from
.wheels, which `make gpu-wheels` fills on a machine with a network.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
# Not under .wheels, which is copied between machines and should stay small.
SITE = ROOT / "build" / f"gpu-site-{sys.implementation.cache_tag}"
LOGS = ROOT / "build" / "gpu-logs"
LIMIT_SECONDS = 450
REHEARSAL_SECONDS = 1800  # with few cores, the checks take turns
BENCHMARK_SECONDS = 110
# Too large to carry, or not used on a GPU.
ASSUMED = (
    "torch",
    "triton",
    "transformers",
    "tokenizers",
    "safetensors",
    "huggingface-hub",
    "numpy",
    "numba",
    "sentencepiece",
)

PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--durations=3"
BF16 = "-k=not (-float16 or -float32)"
# The kernels' tests need over 400 builds, which would take one process most of the time allowed.
APART = "attention", "latent_attention", "pages", "experts", "sampling", "rows", "gpu_quantized"
SAME_BITS = "deterministic", "segments"
OTHERS = [f"--ignore=tests/kernels/test_{name}.py" for name in (*APART, *SAME_BITS, "compile")]
# These run side by side, and the benchmark then runs alone.
CHECKS = {
    **{f"{name} in bf16": (f"tests/kernels/test_{name}.py", BF16) for name in APART},
    "other kernels in bf16": ("tests/kernels", *OTHERS, BF16),
    "same bits in kernels": ("tests/kernels/test_deterministic.py",),
    "same bits in models": ("tests/runner/test_same_bits.py", "tests/runner/test_top_logprobs.py"),
    "same bits at any TP": ("tests/kernels/test_segments.py", "tests/models/test_any_tp.py"),
    "graph replay": ("tests/runner/test_gpu_steps.py",),
    "logits processing, logprobs": (
        "tests/runner/test_logits_processors.py",
        "tests/runner/test_prompt_logprobs.py",
    ),
    "model families": ("tests/models/test_families.py",),
    "diffusion": ("tests/generation/diffusion",),
    "speculation": ("tests/generation/speculative/test_same_tokens.py",),
    "model drafters": ("tests/generation/speculative/test_model_drafters.py",),
    "adapters": ("tests/runner/test_adapters.py",),
    "KV in host memory": ("tests/kvcache/test_offload.py",),
    "NCCL hand-off": ("tests/mesh/test_devices.py", "-k", "a_hand_off"),
    "a peer killed in a transfer": ("tests/mesh/test_devices.py", "-k", "killed_peer"),
    "captured collectives": ("tests/gpu_path/test_one_gpu.py", "-k", "collectives"),
    "events inside a graph": ("tests/gpu_path/test_one_gpu.py", "-k", "events"),
    "low-latency all-reduce": ("tests/distributed/test_peer_memory.py",),
    "closing TP on one GPU": ("tests/gpu_path/test_one_gpu.py", "-k", "two_ranks"),
    "closing TP on two GPUs": ("tests/worker/test_groups.py",),
    "aborting a link": ("tests/transfer/test_aborts.py",),
    "doctor": ("tests/cli/test_doctor.py",),
}


class Row(NamedTuple):
    """The outcome of one check, as a row of the final table."""

    name: str
    verdict: str
    seconds: float
    summary: str


def carried() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], "pytest>=8.0", "pytest-timeout>=2.3"]
    return [each for each in wanted if each.split(">=")[0] not in ASSUMED]


def is_missing(requirement: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)]

    name, oldest = requirement.split(">=")
    try:
        return numbers(metadata.version(name)) < numbers(oldest)
    except metadata.PackageNotFoundError:
        return True


def fetch_wheels(python_version: str) -> None:
    # pip matches a glibc version exactly, so name each up to Ubuntu 22.04's.
    tags = "2014", *(f"_2_{minor}" for minor in range(17, 36))
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in tags]
    target = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
    pins = ["-c", str(ROOT / "constraints.txt")]
    pip = [sys.executable, "-m", "pip", "download", "-q", "-d", str(WHEELS)]
    shutil.rmtree(WHEELS, ignore_errors=True)  # older versions would only add to what is copied
    if subprocess.run([*pip, *pins, *target, *carried()]).returncode:
        sys.exit(f"error: pip could not fetch the wheels for Python {python_version}; see above")


def install_missing() -> None:
    sys.path.insert(0, str(SITE))
    if missing := list(filter(is_missing, carried())):
        offline = ["--no-index", f"--find-links={WHEELS}", f"--target={SITE}", "--upgrade"]
        if subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", *offline, *missing]
        ).returncode:
            sys.exit(
                f"error: {', '.join(missing)} are missing; run `make gpu-wheels` and copy .wheels"
            )


def pytest_arguments(tests: tuple[str, ...], rehearse: bool) -> tuple[str, ...]:
    if not rehearse:
        return *PYTEST, "-m", "gpu", *tests
    any_type = [word for word in tests if word != BF16]  # Triton's interpreter has no bfloat16
    return *PYTEST, "-p", "tests.support.rehearsal", *any_type


def run(name: str, arguments: tuple[str, ...], deadline: float) -> Row:
    path = os.pathsep.join(filter(None, [str(ROOT), str(SITE), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    began = time.monotonic()
    if began >= deadline:
        return Row(name, "NOT RUN", 0, "the checks before it used up the time")
    LOGS.mkdir(parents=True, exist_ok=True)
    file = LOGS / (re.sub(r"\W+", "-", name) + ".log")
    with file.open("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(deadline - began) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
            process.send_signal(signal.SIGINT)  # a test then stops the workers that it started
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read().strip()
    # A thread may log after pytest's last line.
    totals = re.findall(r"^\d+ .* in [\d.]+s.*", output, re.MULTILINE)
    summary = totals[-1] if totals else output.rpartition("\n")[2]
    if verdict != "passed":
        print(f"\n----- {name}: the end of {file} -----\n{output[-6000:]}", flush=True)
    elif " skipped" in summary and " passed" not in summary:
        verdict = "skipped"
    return Row(name, verdict, time.monotonic() - began, summary[:110])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fetch-wheels", metavar="PYTHON_VERSION", help="fill .wheels, and exit")
    parser.add_argument("--rehearse", action="store_true", help="run one CPU twin of each check")
    parser.add_argument(
        "--only", nargs="+", choices=[*CHECKS, "benchmark"], metavar="CHECK", help="by table row"
    )
    options = parser.parse_args()
    chosen = options.only or [*CHECKS, "benchmark"]
    if options.fetch_wheels:
        fetch_wheels(options.fetch_wheels)
        return
    deadline = time.monotonic() + (REHEARSAL_SECONDS if options.rehearse else LIMIT_SECONDS)
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not options.rehearse and subprocess.run(probe, capture_output=True).returncode:
        sys.exit(f"error: {sys.executable} has no torch that finds a GPU; name one with PYTHON=")
    install_missing()
    tests_deadline = deadline - BENCHMARK_SECONDS
    with ThreadPoolExecutor(min(len(CHECKS), os.cpu_count() or 1)) as pool:
        jobs = [
            pool.submit(run, name, pytest_arguments(tests, options.rehearse), tests_deadline)
            for name, tests in CHECKS.items()
            if name in chosen
        ]
    rows = [job.result() for job in jobs]
    if "benchmark" in chosen:
        size = "toy" if options.rehearse else "1b"
        rows.append(run("benchmark", ("-m", "benchmarks.offline", size), deadline))
    print("\nA rehearsal, which shows nothing about a GPU:" if options.rehearse else "")
    for row in rows:
        print(f"{row.name:28} {row.verdict:10} {row.seconds:4.0f} s  {row.summary}")
    sys.exit(any(row.verdict not in ("passed", "skipped") for row in rows))


if __name__ == "__main__":
    main()
