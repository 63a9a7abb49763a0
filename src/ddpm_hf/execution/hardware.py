"""What the machine at hand does natively."""

import shutil

import torch
from torch.utils._triton import has_triton

from ..choices import PRECISIONS
from ..errors import check_choice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Pixels through the network: 2,000 steps of the paper's CIFAR-10 batch, forward and backward.
COMPILE_MIN_PIXELS = 2000 * 128 * 32 * 32 * 3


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


def repays_compiling(device: torch.device, pixels: float) -> bool:
    """Long CUDA jobs, where the tools are there. On a CPU the eager rewrite is faster than the compiled one."""
    return device.type == "cuda" and pixels >= COMPILE_MIN_PIXELS and has_triton() and bool(shutil.which("gcc"))
