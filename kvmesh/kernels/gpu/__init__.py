"""The Triton back end, for NVIDIA GPUs from sm_80 on. Each module holds one family of kernels."""

from kvmesh.kernels.gpu.backend import GpuOps
from kvmesh.kernels.gpu.deterministic import DeterministicOps

__all__ = ["DeterministicOps", "GpuOps"]
