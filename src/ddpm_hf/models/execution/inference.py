"""The rewritten network for sampling and scoring."""

from functools import cached_property
from typing import Any

import torch
import xxhash
from diffusers import UNet2DModel
from torch import Tensor, nn

from ...runtime.devices import exact_fp32, send
from ...runtime.graphs import Graph, Splitter
from ..conditioning import UNCONDITIONAL, Conditioning
from .convolutions import Mode, runs_packed
from .rewrite import RewrittenUNet
from .support import device_of, runs_fused, runs_rewritten, stock_forward

# A CPU batch runs in chunks whose first feature map has this many values, and so stays in the cache.
CHUNK_VALUES = 2**21
# A GPU gains nothing from larger chunks than this, and a graph of them holds about a gigabyte.
DEVICE_CHUNK_VALUES = 2**25
# One for each size of chunk. Tuning takes turns between two batch sizes, and each may leave a smaller last chunk.
GRAPHS_KEPT = 4


def fingerprint(unet: nn.Module) -> str:
    """Hash the weights. Version counters would miss `.data` writes, which diffusers' own EMA makes."""
    digest = xxhash.xxh3_128()
    for parameter in unet.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Network:
    """`unet` without dropout or gradients. Its weights must not change while this is in use."""

    def __init__(self, unet: UNet2DModel, dtype: torch.dtype) -> None:
        self.unet = unet
        self.dtype = dtype
        self.rewritten = runs_rewritten(unet)
        self._splitter = Splitter()
        self._built: tuple[Mode, RewrittenUNet] | None = None
        self._graphs: dict[torch.Size, Graph] = {}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.unet)

    @torch.no_grad()
    def __call__(
        self, x: Tensor, t: Any, conditioning: Conditioning = UNCONDITIONAL, offset: Tensor | None = None
    ) -> Tensor:
        """Run on x (B, C, H, W) at one timestep or (B,), and return float32. `offset` joins the time embedding."""
        x = conditioning.beside(x)
        t = send(torch.as_tensor(t).reshape(-1), x.device)
        with exact_fp32(self.dtype, x.device):
            if not self.rewritten:
                return self._splitter.run(self._stock, x, t.expand(len(x)), conditioning, offset)
            with torch.autocast(x.device.type, enabled=False):
                return (self._in_chunks if x.is_cpu else self._graphed)(x, t, conditioning.labels, offset)

    def _in_chunks(self, x: Tensor, t: Tensor, labels: Tensor | None, offset: Tensor | None) -> Tensor:
        count, _, height, width = x.shape
        count = max(1, min(count, CHUNK_VALUES // (height * width * self.unet.conv_in.out_channels)))
        size = (count, height, width) if runs_packed(self.dtype, x.device) else None
        with torch.inference_mode():
            rewritten = self._build(Mode(self.dtype, size=size))
            embedding = rewritten.embed(t, labels, offset).expand(len(x), -1)
            chunks = [rewritten(*chunk) for chunk in zip(x.split(count), embedding.split(count))]
        return torch.cat(chunks)  # outside inference mode, so that callers get an ordinary tensor

    def _graphed(self, x: Tensor, t: Tensor, labels: Tensor | None, offset: Tensor | None) -> Tensor:
        # Not in inference mode: a capture there would make the generator's state unusable for training's graphs.
        rewritten = self._build(Mode(self.dtype, fused=runs_fused(x.device)))

        def replay(x: Tensor, embedding: Tensor) -> Tensor:
            graph = self._graphs.pop(x.shape, None) or Graph(x.device)
            self._graphs = dict([*self._graphs.items(), (x.shape, graph)][-GRAPHS_KEPT:])
            return graph.run(rewritten, x, embedding)

        most = max(1, DEVICE_CHUNK_VALUES // (x[0, 0].numel() * self.unet.conv_in.out_channels))
        return self._splitter.run(replay, x, rewritten.embed(t, labels, offset).expand(len(x), -1), most=most)

    def _build(self, mode: Mode) -> RewrittenUNet:
        if self._built is None or self._built[0] != mode:
            self._built = None  # free the old weights before making the new
            self._built = mode, RewrittenUNet(self.unet, mode)
        return self._built[1]

    def _stock(self, x: Tensor, t: Tensor, conditioning: Conditioning, offset: Tensor | None) -> Tensor:
        def add_offset(module: nn.Module, inputs: object, embedding: Tensor) -> Tensor:
            return embedding if offset is None else embedding + offset.to(embedding)

        was_training = self.unet.training
        hook = self.unet.time_embedding.register_forward_hook(add_offset)  # stock's forward takes no such argument
        try:
            return stock_forward(self.unet.eval(), self.dtype, x, t, conditioning)
        finally:
            hook.remove()
            self.unet.train(was_training)


class NetworkCache:
    """Keeps a `Network`, with its packed weights or its graphs, for as long as the weights are the same."""

    def __init__(self) -> None:
        self._kept: Network | None = None
        self._key: tuple = ()
        self._weights = torch.empty(0)  # a copy on the GPU, where comparing is far quicker than hashing

    def __reduce__(self) -> tuple[type, tuple]:
        return NetworkCache, ()  # packed weights and graphs cannot be copied, and a copy can make its own

    def get(self, unet: UNet2DModel, dtype: torch.dtype) -> Network:
        network = Network(unet, dtype)
        if device_of(unet).type == "meta":  # offloaded, so there is nothing to keep or to compare
            self._kept, self._key, self._weights = None, (), torch.empty(0)
            return network
        # A graph reads some parameters by address, and moving a network changes those.
        addresses = [parameter.data_ptr() for parameter in unet.parameters()]
        key = unet, dtype, network.rewritten, addresses
        kept = self._kept if key == self._key else None
        if device_of(unet).type == "cpu":
            is_same = network.fingerprint == (kept and kept.fingerprint)
        else:
            weights = torch.cat([_in_memory_order(parameter.detach()) for parameter in unet.parameters()])
            is_same = kept is not None and torch.equal(weights, self._weights)
            self._weights = weights
        self._kept, self._key = kept if kept and is_same else network, key
        return self._kept


def _in_memory_order(parameter: Tensor) -> Tensor:
    """Flatten a parameter, with no copy for either of a kernel's layouts."""
    return (parameter if parameter.is_contiguous() or parameter.ndim < 4 else parameter.movedim(1, -1)).flatten()
