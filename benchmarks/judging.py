"""A quick measure of sample quality: `dinov2-small` on pictures resized to 112 pixels, and ResNet-50 beside it."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from measuring import DEVICE
from transformers import AutoModel

from ddpm_hf import DataConfig
from ddpm_hf.data.cache import prepare
from ddpm_hf.data.sources import open_source
from ddpm_hf.evaluation import features, statistics
from ddpm_hf.images import grid, to_pil
from ddpm_hf.runtime.devices import autocast, compute_dtype

SIDE = 112
RESNET_SIDE = 128
GRID_PICTURES = 32


def read(data, shape, count=None):
    """(N, C, H, W) in [-1, 1]: all the pictures, or `count` from all over the data."""
    config = DataConfig(dataset_name=data)
    source = open_source(config)
    pictures = prepare(source.spread(count) if count else source, config, shape[1:], shape[0])
    return pictures.batch(np.arange(len(pictures)))


def save_grid(x, file):
    grid(to_pil(x[:GRID_PICTURES]), 8).save(file)


@torch.no_grad()
def resnet_features(x):
    """ResNet-50's pooled features. No run sees them, whereas clusters are found with DINOv2."""
    model = AutoModel.from_pretrained("microsoft/resnet-50").eval().to(DEVICE)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (features.IMAGENET_MEAN, features.IMAGENET_STD))
    x = F.interpolate(x, RESNET_SIDE, mode="bicubic", antialias=True).clamp(-1, 1) / 2 + 0.5
    with autocast(DEVICE, compute_dtype("auto", DEVICE)):
        return torch.cat(
            [model(((part - mean) / std).to(DEVICE)).pooler_output.flatten(1).float().cpu() for part in x.split(16)]
        )


class Judge:
    def __init__(self, real):
        self.network = features.dinov2("facebook/dinov2-small", DEVICE, compute_dtype("auto", DEVICE), SIDE)
        self.pictures = real
        self.real = self.network(real)

    @cached_property
    def real_by_resnet(self):
        return resnet_features(self.pictures)

    def resnet_distance(self, x):
        return statistics.frechet_distance(resnet_features(x), self.real_by_resnet)

    def scores(self, x):
        """The Fréchet distance and the recall."""
        ours = self.network(x)
        return statistics.frechet_distance(ours, self.real), statistics.share_inside(self.real, ours)
