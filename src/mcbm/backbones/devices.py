"""Which device to run on, and what is fast there."""

import torch

from mcbm.runtime.errors import McbmError, brief


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        gpu = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
        return torch.device(gpu or "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise McbmError(
            f"The device {name!r} cannot be used here ({brief(error)[:100]}). Try --device cpu."
        ) from None


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY lowers it.
    return device.type == "cpu" and allowed and torch.cpu._is_avx512_bf16_supported()


def is_out_of_memory(error: RuntimeError) -> bool:
    """Recognise an out-of-memory error. Other devices than CUDA tell it only in the message."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)
