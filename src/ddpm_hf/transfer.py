"""Host to device."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for queued CUDA work. Only CUDA promises to have read a temporary before it returns."""
    return tensor.to(device, non_blocking=device.type == "cuda")
