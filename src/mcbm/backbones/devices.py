"""Which device to run on, and what is fast there."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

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


def has_fast_linear(device: torch.device) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()


class FastLinear(TorchFunctionMode):
    """Runs float32 linear layers over tokens on oneDNN. PyTorch's own choice is slow on AMD."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3:
            x, weight, _ = args
            if x.ndim > weight.ndim == 2 and x.dtype == weight.dtype == torch.float32:
                return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


def is_out_of_memory(error: RuntimeError) -> bool:
    """Recognise an out-of-memory error. Other devices than CUDA tell it only in the message."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)
