"""The rewritten network for training: in a loop of one's own, and in our trainer."""

import copy
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor, nn

from ...errors import InputError
from ...runtime.devices import DTYPE_NAMES, send
from ..augmentation import PARAMETERS
from ..conditioning import UNCONDITIONAL, Conditioning
from .convolutions import Mode
from .rewrite import RewrittenUNet
from .support import EQUAL_FORWARDS, is_covered, runs_fused, runs_rewritten, stock_forward


def optimize_unet(unet: UNet2DModel) -> UNet2DModel:
    """Return a `UNet2DModel` that shares `unet`'s parameters, and computes the same function on our forward pass.

    It computes in the precision of any autocast around it. Both networks save as stock ones. A network that our
    forward pass does not cover is returned as it is, and one that gains hooks or adapters later runs on its own.
    """
    if isinstance(unet, nn.parallel.DistributedDataParallel) or "_original_forward" in vars(unet):
        raise InputError("call optimize_unet before accelerator.prepare")
    if not is_covered(unet):
        return unet
    model = copy.copy(unet)
    model.forward = MethodType(forward, model)
    return model


def forward(
    unet: UNet2DModel, sample: Tensor, timestep: Any, class_labels: Tensor | None = None, return_dict: bool = True
) -> Any:
    """Stand in for `UNet2DModel.forward`, which is left to raise its own errors and to be compiled."""
    device, stored = sample.device, unet.conv_in.weight.dtype
    has_right_labels = (class_labels is None) == (unet.class_embedding is None)
    if torch.compiler.is_compiling() or not (has_right_labels and stored in DTYPE_NAMES and runs_rewritten(unet)):
        return UNet2DModel.forward(unet, sample, timestep, class_labels, return_dict)
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else stored
    t = timestep if torch.is_tensor(timestep) else torch.tensor(int(timestep))
    t = send(t.reshape(-1), device).expand(len(sample))
    output = _rewritten(unet, dtype, _with_gradient(unet, sample), t, class_labels, None).to(stored)
    return UNet2DOutput(output) if return_dict else (output,)


EQUAL_FORWARDS.append(forward)


def _rewritten(
    unet: UNet2DModel, dtype: torch.dtype, x: Tensor, t: Tensor, labels: Tensor | None, offset: Tensor | None
) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        rewritten = RewrittenUNet(unet, Mode(dtype, training=True, fused=x.is_cuda))
        return rewritten(x, rewritten.embed(t, labels, offset))


def _with_gradient(unet: UNet2DModel, x: Tensor) -> Tensor:
    """Work around a frozen first layer: on a CPU, PyTorch's channels-last group norm crashes without a gradient."""
    is_frozen = x.is_cpu and not unet.conv_in.weight.requires_grad and not x.requires_grad
    return x.detach().requires_grad_() if is_frozen else x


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
        """Run on x (B, C, H, W) at timesteps (B,) that are on its device, and return float32."""
        x = _with_gradient(self.unet, conditioning.beside(x))
        with torch.autocast(x.device.type, enabled=False):
            offset = None
            if self.augmentation is not None and conditioning.augmentation is not None:
                offset = F.linear(conditioning.augmentation, self.augmentation)
            if self.cluster_offsets is not None and conditioning.cluster is not None:
                offset = conditioning.cluster @ self.cluster_offsets + (0 if offset is None else offset)
            if not self.rewritten:
                return self._stock(x, t, conditioning, offset)
        return _rewritten(self.unet, self.dtype, x, t, conditioning.labels, offset)

    def _stock(self, x: Tensor, t: Tensor, conditioning: Conditioning, offset: Tensor | None) -> Tensor:
        self._offset = offset
        try:
            return stock_forward(self.unet, self.dtype, x, t, conditioning)
        finally:
            self._offset = None

    def _add_offset(self, module: nn.Module, inputs: object, embedding: Tensor) -> Tensor:
        """Add the offset to stock's time embedding. This is a hook, since its forward takes no such argument."""
        return embedding if self._offset is None else embedding + self._offset
