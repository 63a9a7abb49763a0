"""The rewritten network for sampling and scoring."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
import xxhash
from diffusers import UNet2DModel
from torch import Tensor, nn

from ..transfer import send
from .hardware import runs_on_onednn
from .mode import Mode
from .rewrite import RewrittenUNet
from .support import is_covered, stock_forward

# A CPU batch runs in pieces whose first feature map has this many values, and so stays in the cache.
PIECE_VALUES = 2**21
EMBEDDINGS_AT_ONCE = 32


def fingerprint(unet: nn.Module) -> str:
    """A hash of the weights. Version counters would miss `.data` writes, which diffusers' own EMA makes."""
    digest = xxhash.xxh3_128()
    for parameter in unet.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _on_device(t: Any, x: Tensor) -> Tensor:
    return send(torch.as_tensor(t).reshape(-1), x.device)


class Network:
    """`unet` without dropout or gradients. Its weights must not change while this is in use."""

    def __init__(self, unet: UNet2DModel, dtype: torch.dtype, compiled: bool = False) -> None:
        self.unet, self.dtype, self.compiled, self.covered = unet, dtype, compiled, is_covered(unet)
        self._built: tuple[Mode, RewrittenUNet, Callable[..., Tensor]] | None = None
        self._expected: list[int] = []
        self._embeddings: dict[int, Tensor] = {}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.unet)

    def expect(self, timesteps: Iterable[Any]) -> None:
        """Say which timesteps are coming, so that one pass over the embedding's weights serves many."""
        self._expected, self._embeddings = list(dict.fromkeys(t for t in timesteps if isinstance(t, int))), {}

    @torch.no_grad()
    def __call__(self, x: Tensor, t: int | Tensor, labels: Tensor | None = None) -> Tensor:
        if not self.covered:
            return self._stock(x, _on_device(t, x), labels)
        count, _, height, width = x.shape
        if x.is_cpu:
            count = max(1, min(count, PIECE_VALUES // (height * width * self.unet.conv_in.out_channels)))
        mode = Mode(self.dtype, size=(count, height, width) if runs_on_onednn(self.dtype, x.device) else None)
        with torch.autocast(x.device.type, enabled=False), torch.inference_mode(not self.compiled), torch.no_grad():
            rewritten, run = self._build(mode)
            embedding = self._embed(rewritten, x, t, labels).expand(len(x), -1)
            pieces = [run(*piece) for piece in zip(x.split(count), embedding.split(count))]
        return torch.cat(pieces)  # outside inference mode, so that callers get an ordinary tensor

    def _embed(self, rewritten: RewrittenUNet, x: Tensor, t: int | Tensor, labels: Tensor | None) -> Tensor:
        expected, embeddings = self._expected, self._embeddings
        if labels is not None or not isinstance(t, int) or t not in expected:
            return rewritten.embed(_on_device(t, x), labels)
        if t not in embeddings:
            coming = expected[expected.index(t) :][:EMBEDDINGS_AT_ONCE]
            self._embeddings = embeddings = dict(zip(coming, rewritten.embed(_on_device(coming, x), None).split(1)))
        return embeddings[t]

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
        self._kept: Network | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return NetworkCache, ()  # packed weights cannot be copied, and a copy can pack its own

    def get(self, unet: UNet2DModel, dtype: torch.dtype, compiled: bool = False) -> Network:
        network, kept = Network(unet, dtype, compiled), self._kept
        # On an accelerator, rebuilding is quicker than hashing.
        if not (network.covered and unet.device.type == "cpu"):
            self._kept = None
            return network
        key = (unet, dtype, network.fingerprint)
        self._kept = kept if kept and (kept.unet, kept.dtype, kept.fingerprint) == key else network
        return self._kept
