"""The rewritten network for training."""

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from .hardware import runs_on_onednn
from .mode import Mode
from .rewrite import RewrittenUNet
from .support import is_covered, stock_forward


def channels_last(unet: UNet2DModel) -> UNet2DModel:
    """In place. Every parameter gets memory of its own: loaded ones are mapped from a file, and unaligned."""
    for parameter in unet.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.channels_last if parameter.ndim == 4 else None)
    return unet


class TrainableUNet(nn.Module):
    """Holds `unet`, so that `accelerator.prepare` sees its parameters, and computes its function in `dtype`."""

    def __init__(self, unet: UNet2DModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.unet, self.dtype, self.covered = channels_last(unet), dtype, is_covered(unet)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        if not self.covered:
            return stock_forward(self.unet, self.dtype, x, t, labels)
        is_tuned = not torch.compiler.is_compiling() and runs_on_onednn(self.dtype, x.device)
        mode = Mode(self.dtype, self.training, (len(x), x.shape[2], x.shape[3]) if is_tuned else None, training=True)
        with torch.autocast(x.device.type, enabled=False):
            rewritten = RewrittenUNet(self.unet, mode)
            return rewritten(x, rewritten.embed(t, labels))
