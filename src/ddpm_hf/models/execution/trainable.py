"""The rewritten network for training."""

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from ..conditioning import UNCONDITIONAL, Conditioning
from .hardware import runs_fused
from .mode import Mode
from .rewrite import RewrittenUNet
from .support import runs_rewritten, stock_forward


def lay_out(unet: UNet2DModel, memory_format: torch.memory_format) -> UNet2DModel:
    """In place. Every parameter gets memory of its own: loaded ones are mapped from a file, and unaligned."""
    for parameter in unet.parameters():
        parameter.data = parameter.data.clone(memory_format=memory_format if parameter.ndim == 4 else None)
    return unet


class TrainableUNet(nn.Module):
    """Holds `unet` and computes its function in `dtype`, with gradients.

    `compiled` says that the caller will wrap this in `torch.compile`, which then makes a GPU's kernels itself.
    """

    def __init__(self, unet: UNet2DModel, dtype: torch.dtype, compiled: bool = False) -> None:
        super().__init__()
        on_cpu = unet.device.type == "cpu"
        self.dtype = dtype
        self.rewritten = (on_cpu or not compiled) and runs_rewritten(unet)
        self.fused = self.rewritten and runs_fused(unet.device)
        # Stock's eager forward pass on a GPU is slower channels-last, since its group norm transposes.
        self.layout = torch.channels_last if on_cpu or compiled or self.fused else torch.contiguous_format
        self.unet = lay_out(unet, self.layout)

    def forward(self, x: Tensor, t: Tensor, conditioning: Conditioning = UNCONDITIONAL) -> Tensor:
        """x: (B, C, H, W); t: (B,), on x's device. The output is in float32."""
        if not self.rewritten:
            return stock_forward(self.unet, self.dtype, x, t, conditioning)
        mode = Mode(self.dtype, dropout=self.training, training=True, fused=self.fused)
        with torch.autocast(x.device.type, enabled=False):
            rewritten = RewrittenUNet(self.unet, mode)
            return rewritten(x, rewritten.embed(t, conditioning.labels))
