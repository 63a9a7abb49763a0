"""What the machine at hand does natively."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from ..choices import PRECISIONS
from ..errors import check_choice, first_line

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware has it, since emulated bf16 is slower than fp32."""
    check_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def runs_on_onednn(dtype: torch.dtype, device: torch.device) -> bool:
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and dtype in (torch.float32, compute_dtype("auto", device))
    )


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Intel's AMX, which multiplies bf16 several times faster than it can add it."""
    return dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


@cache
def runs_fused(device: torch.device) -> bool:
    """Whether our Triton kernels run on `device`."""
    if device.type != "cuda":
        return False
    try:
        from .fused import try_kernels

        with torch.cuda.device(device):
            try_kernels(device)
    except Exception as error:  # a missing package, compiler or header, or an old card: each fails its own way
        logger.warning("Triton does not run here (%s), so diffusers' slower forward pass is used", first_line(error))
        return False
    return True


@contextmanager
def exact_fp32(dtype: torch.dtype) -> Iterator[None]:
    """cuDNN rounds fp32 to TF32 unless it is told not to, which suits only the fp32 layers of a half-precision job."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = dtype != torch.float32
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
