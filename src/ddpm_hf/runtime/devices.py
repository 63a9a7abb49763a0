"""Choosing a device and a precision, and moving tensors there."""

__lazy_modules__ = ["accelerate.utils"]  # `inspect` does without

import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env, recursively_apply
from torch import Tensor

from ..config.options import PRECISIONS
from ..errors import InputError, check_choice, first_line, flag

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FIRST_TENSOR_CORES = (7, 0)  # the CUDA capability from which fp16 is faster than fp32


def best_device() -> torch.device:
    """Return the accelerator if there is one that this PyTorch has kernels for, and otherwise the CPU."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    try:
        return _start(found)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise InputError(f"cannot use {found}: {first_line(error)}; try {flag('device', 'cpu')}") from error
        logger.warning("This build of PyTorch has no kernels for this GPU, so the CPU is used. Install one that has")
        return torch.device("cpu")


def find_device(asked: str | torch.device | None) -> torch.device:
    """Return the device that was asked for, proven to work, or else the best at hand."""
    if asked is None:
        return best_device()
    try:
        return _start(asked)
    except Exception as error:  # a misspelt name, a build without it and a missing card each fail their own way
        raise InputError(f"cannot use {flag('device', str(asked))}: {first_line(error)}") from error


def _start(name: str | torch.device) -> torch.device:
    """Run a first kernel on a device, and have it raise an error when its memory runs out."""
    device = torch.ones(1, device=name).device
    # The driver of Windows and WSL2 would spill into system memory, at a fraction of the speed.
    can_spill = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    if device.type == "cuda" and can_spill and torch.cuda.get_per_process_memory_fraction(device) == 1:
        free, total = torch.cuda.mem_get_info(device)
        torch.cuda.set_per_process_memory_fraction((free + torch.cuda.memory_reserved(device)) / total, device)
    return device


def bf16_or_fp32(device: torch.device) -> torch.dtype:
    """Choose bf16 where the hardware has it, since emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # PyTorch has no public way to ask, and without one we assume not.
        is_native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return torch.bfloat16 if is_native else torch.float32


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return a precision's type. `auto` is bf16 where it is native, fp16 on older NVIDIA cards, and otherwise fp32."""
    check_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return DTYPES[precision]
    dtype = bf16_or_fp32(device)
    if dtype == torch.float32 and device.type == "cuda":
        return torch.float16 if torch.cuda.get_device_capability(device) >= FIRST_TENSOR_CORES else dtype
    return dtype


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context for mixed precision in `dtype`, which does nothing for fp32."""
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


@contextmanager
def exact_fp32(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Keep cuDNN from rounding the convolutions of an fp32 job to TF32, as it does by default."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    if device.type != "cuda" or dtype != torch.float32 or convolutions.fp32_precision != "tf32":
        yield
        return
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = "tf32"


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without waiting for queued work. MPS must wait, or it may read a temporary that is gone."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def map_tensors[Nested](function: Callable[[Tensor], Tensor], nested: Nested) -> Nested:
    """Apply `function` to each tensor of `nested`, which is a tensor, None, or a tuple of those to any depth."""
    return recursively_apply(function, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, tuple):
        return [tensor for part in nested for tensor in tensors_in(part)]
    return [nested] if isinstance(nested, Tensor) else []
