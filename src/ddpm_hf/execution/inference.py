"""The rewritten network for sampling and scoring."""

from collections.abc import Callable
from typing import Any

import torch
import xxhash
from diffusers import UNet2DModel
from torch import Tensor, nn

from ..transfer import send
from .hardware import can_pack
from .mode import Mode
from .rewrite import RewrittenUNet
from .support import is_covered, stock_forward

# A CPU batch runs in pieces whose first feature map has this many values, and so stays in the cache.
PIECE_VALUES = 2**21


def fingerprint(unet: nn.Module) -> str:
    """A hash of the weights. Version counters would miss `.data` writes, which diffusers' own EMA makes."""
    digest = xxhash.xxh3_128()
    for parameter in unet.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Network:
    """`unet` without dropout or gradients. Its weights must not change while this is in use."""

    def __init__(self, unet: UNet2DModel, dtype: torch.dtype, compiled: bool = False) -> None:
        self.unet, self.dtype, self.compiled, self.covered = unet, dtype, compiled, is_covered(unet)
        self._built: tuple[Mode, RewrittenUNet, Callable[..., Tensor]] | None = None

    @torch.no_grad()
    def __call__(self, x: Tensor, t: int | Tensor, labels: Tensor | None = None) -> Tensor:
        t = send(torch.as_tensor(t).reshape(-1), x.device)
        if not self.covered:
            return self._stock(x, t, labels)
        size, pixels = len(x), x.shape[2] * x.shape[3]
        if x.is_cpu:
            size = max(1, min(size, PIECE_VALUES // (pixels * self.unet.conv_in.out_channels)))
        with torch.autocast(x.device.type, enabled=False), torch.inference_mode(not self.compiled), torch.no_grad():
            packed = can_pack(self.dtype, x.device)
            rewritten, run = self._build(Mode(self.dtype, packed=packed, pixels=size * pixels * packed))
            embedding = rewritten.embed(t, labels).expand(len(x), -1)
            pieces = [run(*piece) for piece in zip(x.split(size), embedding.split(size))]
        return torch.cat(pieces)  # outside inference mode, so that callers get an ordinary tensor

    def _build(self, mode: Mode) -> tuple[RewrittenUNet, Callable[..., Tensor]]:
        if self._built is None or self._built[0] != mode:
            self._built = None  # free the old weights before making the new
            rewritten = RewrittenUNet(self.unet, mode)
            self._built = mode, rewritten, torch.compile(rewritten.__call__) if self.compiled else rewritten
        return self._built[1:]

    def _stock(self, x: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
        was_training = self.unet.training
        try:
            return stock_forward(self.unet.eval(), self.dtype, x, t, labels)
        finally:
            self.unet.train(was_training)


class NetworkCache:
    """Keeps a CPU `Network` between calls, for as long as the weights are the same."""

    def __init__(self) -> None:
        self._kept: tuple[Any, Network] | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return NetworkCache, ()  # packed weights cannot be copied, and a copy can pack its own

    def get(self, unet: UNet2DModel, dtype: torch.dtype, compiled: bool = False) -> Network:
        # On an accelerator, rebuilding is quicker than hashing.
        if unet.device.type != "cpu" or not is_covered(unet):
            self._kept = None
            return Network(unet, dtype, compiled)
        key = (unet, dtype, fingerprint(unet))
        if self._kept is None or self._kept[0] != key:
            self._kept = key, Network(unet, dtype)
        return self._kept[1]
