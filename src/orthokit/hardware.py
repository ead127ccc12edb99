"""Which float types to compute in."""

import functools

import torch


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which to sum values of this type: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
