"""Which of our fast forms the machine at hand can run."""

import logging
from functools import cache

import torch

from ...errors import first_line
from ...runtime.devices import bf16_or_fp32, cpu_has
from .packed import try_packing

logger = logging.getLogger(__name__)


def runs_packed(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether oneDNN has kernels for `dtype` here, and PyTorch lets us pack weights for them."""
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and dtype in (torch.float32, bf16_or_fp32(device))
        and _can_pack()
    )


@cache
def _can_pack() -> bool:
    """The operators are private, so any release may drop or change them."""
    try:
        try_packing()
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.info("This PyTorch cannot pack weights (%s), so sampling is slower", first_line(error))
        return False
    return True


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Intel's AMX, which multiplies bf16 several times faster than it can add it."""
    return dtype == torch.bfloat16 and cpu_has("amx_tile")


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
