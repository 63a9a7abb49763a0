"""The rewritten network for training."""

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from .hardware import runs_fused, runs_on_onednn
from .mode import Mode
from .rewrite import RewrittenUNet
from .support import runs_rewritten, stock_forward


def lay_out(unet: UNet2DModel, memory_format: torch.memory_format) -> UNet2DModel:
    """In place. Every parameter gets memory of its own: loaded ones are mapped from a file, and unaligned."""
    for parameter in unet.parameters():
        parameter.data = parameter.data.clone(memory_format=memory_format if parameter.ndim == 4 else None)
    return unet


class TrainableUNet(nn.Module):
    """Holds `unet`, so that `accelerator.prepare` sees its parameters, and computes its function in `dtype`.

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

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        if not self.rewritten:
            return stock_forward(self.unet, self.dtype, x, t, labels)
        is_tuned = not torch.compiler.is_compiling() and runs_on_onednn(self.dtype, x.device)
        size = (len(x), x.shape[2], x.shape[3]) if is_tuned else None
        mode = Mode(self.dtype, self.training, size, training=True, fused=self.fused)
        with torch.autocast(x.device.type, enabled=False):
            rewritten = RewrittenUNet(self.unet, mode)
            return rewritten(x, rewritten.embed(t, labels))
