"""The hardware at hand, and which float types to compute in."""

import functools
import os

import torch

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# torch gives oneDNN no convolution of a single image with this many entries or fewer.
_SMALL_IMAGE = 20480


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which to sum values of this type: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


def float64_device(device: torch.device) -> torch.device:
    """Return where to compute in float64 with tensors from this device. Apple's MPS has no such type."""
    return torch.device("cpu") if device.type == "mps" else device


def to_float64(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in float64, on a device that has that type."""
    return tensor.to(float64_device(tensor.device)).double()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. On the CPU and on MPS, torch raises a plain ``RuntimeError``."""
    phrases = ("DefaultCPUAllocator", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def describe(device: torch.device) -> str:
    """Name what a figure was measured on."""
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads"
    return (
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu}, torch {torch.__version__}"
    )


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN does the multiplying, and its own setting may hold it to older instructions.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    held_back = limit.startswith(("SSE", "AVX2")) or limit in ("AVX", "AVX512_CORE", "AVX512_CORE_VNNI")
    return device.type == "cpu" and not held_back and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def prefers_onednn(matrix: torch.Tensor) -> bool:
    """Return whether to multiply as a 1×1 convolution. MKL has half of oneDNN's speed on AMD's AVX-512."""
    usable = _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)
    return usable and matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() > _SMALL_IMAGE
