"""The rewritten network for training."""

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from ..augmentation import PARAMETERS
from ..conditioning import UNCONDITIONAL, Conditioning
from .convolutions import Mode
from .rewrite import RewrittenUNet
from .support import runs_fused, runs_rewritten, stock_forward


def lay_out(unet: UNet2DModel, memory_format: torch.memory_format) -> UNet2DModel:
    """Give every tensor memory of its own, in place. Loaded ones are mapped from a file, and unaligned."""
    for parameter in unet.parameters():
        parameter.data = parameter.data.clone(memory_format=memory_format if parameter.ndim == 4 else None)
    for buffer in unet.buffers():
        buffer.data = buffer.data.clone()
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
        self.dropout = unet.config.dropout
        self.augmentation: Tensor | None = None
        self.cluster_offsets: Tensor | None = None
        self._offset: Tensor | None = None
        if not self.rewritten:
            self.unet.time_embedding.register_forward_hook(self._add_offset)

    def learn_augmentation(self) -> None:
        """Add the layer that tells the network how a picture was augmented. It starts at zero, and is not exported."""
        width = self.unet.time_embedding.linear_2.out_features
        self.augmentation = nn.Parameter(torch.zeros(width, PARAMETERS, device=self.unet.device))

    def learn_clusters(self, offsets: Tensor) -> None:
        """Add a copy of the clusters' offsets, to be trained."""
        self.cluster_offsets = nn.Parameter(offsets.detach().to(self.unet.device, copy=True))

    def set_dropout(self, rate: float) -> None:
        """Set the residual blocks' dropout, for training only; the config keeps its own."""
        if rate != self.dropout:
            self.dropout = rate
            for module in self.unet.modules():
                if isinstance(module, ResnetBlock2D):
                    module.dropout.p = rate

    def forward(self, x: Tensor, t: Tensor, conditioning: Conditioning = UNCONDITIONAL) -> Tensor:
        """x: (B, C, H, W); t: (B,), on x's device. The output is in float32."""
        x = conditioning.beside(x)
        if x.is_cpu and not self.unet.conv_in.weight.requires_grad and not x.requires_grad:
            x = x.detach().requires_grad_()  # PyTorch's channels-last group norm crashes if its input needs no gradient
        with torch.autocast(x.device.type, enabled=False):
            offset = None
            if self.augmentation is not None and conditioning.augmentation is not None:
                offset = F.linear(conditioning.augmentation, self.augmentation)
            if self.cluster_offsets is not None and conditioning.cluster is not None:
                offset = conditioning.cluster @ self.cluster_offsets + (0 if offset is None else offset)
            if not self.rewritten:
                return self._stock(x, t, conditioning, offset)
            mode = Mode(self.dtype, dropout=self.training, training=True, fused=self.fused)
            rewritten = RewrittenUNet(self.unet, mode)
            return rewritten(x, rewritten.embed(t, conditioning.labels, offset))

    def _stock(self, x: Tensor, t: Tensor, conditioning: Conditioning, offset: Tensor | None) -> Tensor:
        self._offset = offset
        try:
            return stock_forward(self.unet, self.dtype, x, t, conditioning)
        finally:
            self._offset = None

    def _add_offset(self, module: nn.Module, inputs: object, embedding: Tensor) -> Tensor:
        """Add the offset to stock's time embedding. This is a hook, since its forward takes no such argument."""
        return embedding if self._offset is None else embedding + self._offset
