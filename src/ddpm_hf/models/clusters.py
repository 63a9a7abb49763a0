"""Conditioning on a cluster of similar pictures, which gives unlabelled data the benefit of labels (Li et al. 2024).

Each cluster has a learned offset to the time embedding. The offsets are kept apart from the UNet, which also trains
without them, and so stays a stock network that needs no label.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from ..runtime.devices import send
from .conditioning import UNCONDITIONAL, Conditioning, Kind
from .execution import Network, fingerprint

CLUSTER_DROPOUT = 0.1  # the share of pictures that train without their cluster


class Clusters(ModelMixin, ConfigMixin, Kind):
    """A model's clusters. They hold nothing of the pictures but how many each had."""

    field = "cluster"
    argument = "latents"

    offsets: Tensor  # (count, width)
    sizes: Tensor  # (count,): training pictures
    classes: Tensor  # (count,): the row of the class that each is a part of; 0 in a model without classes

    @register_to_config
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.offsets = nn.Parameter(torch.zeros(count, width))
        self.register_buffer("sizes", torch.ones(count, dtype=torch.long))
        self.register_buffer("classes", torch.zeros(count, dtype=torch.long))

    def for_training(self, x0: Tensor, given: Tensor | None, is_dropped: Tensor) -> Tensor:
        """Return one-hot rows for the pictures' clusters, in which -1 means none."""
        given = torch.full((len(x0),), -1) if given is None else given.masked_fill(is_dropped, -1)
        return send(F.one_hot(given + 1, len(self.offsets) + 1)[:, 1:].float(), x0.device)

    def for_sampling(self, given: Tensor | None, count: int, size: tuple[int, int], told: Conditioning) -> Tensor:
        """Choose among the clusters of each picture's class, in the data's proportions. `given` is x_T, or None.

        The first value of x_T chooses. So the same noise gives the same picture, and the generator is left alone.
        """
        if given is None:
            return torch.zeros(count, len(self.offsets))
        starts, ends = self._spans(torch.zeros(count) if told.labels is None else told.labels)
        place = torch.special.ndtr(given[:, 0, 0, :1].cpu().double())
        return ((starts < place) & (place <= ends)).float()

    def dropped(self, value: Tensor) -> None:
        """Return None, since only autoguidance drops a cluster: the guide is never told it."""

    def first_values(self) -> list[float]:
        """Return, for each cluster, a first value of x_T that chooses it."""
        starts, ends = self._spans(self.classes.cpu())
        return torch.special.ndtri((starts + ends).diagonal() / 2).tolist()

    def _spans(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Share 0..1 out among the clusters of each label. Returns the starts and the ends, each (B, count)."""
        sizes = self.sizes.cpu().double() * (self.classes.cpu() == labels[:, None])
        ends, total = sizes.cumsum(1), sizes.sum(1, keepdim=True).clamp(min=1)
        return (ends - sizes) / total, ends / total


@dataclass(frozen=True)
class Clustered:
    """Stands in for a `Network`, and adds each picture's offset."""

    network: Network
    clusters: Clusters

    @property
    def fingerprint(self) -> str:
        return f"{self.network.fingerprint} {fingerprint(self.clusters)}"

    def __call__(self, x: Tensor, t: Any, conditioning: Conditioning = UNCONDITIONAL) -> Tensor:
        cluster = conditioning.cluster
        offset = None if cluster is None else cluster @ send(self.clusters.offsets.detach(), x.device)
        return self.network(x, t, conditioning, offset)
