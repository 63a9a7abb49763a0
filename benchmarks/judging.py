"""A quick measure of sample quality: `dinov2-small` on pictures resized to 112 pixels."""

import numpy as np
from measuring import DEVICE

from ddpm_hf import DataConfig
from ddpm_hf.data.cache import prepare
from ddpm_hf.data.sources import open_source
from ddpm_hf.evaluation import features, statistics
from ddpm_hf.images import grid, to_pil
from ddpm_hf.runtime.devices import compute_dtype

SIDE = 112
GRID_PICTURES = 32


def read(data, shape, count=None):
    """(N, C, H, W) in [-1, 1]: all the pictures, or `count` from all over the data."""
    config = DataConfig(dataset_name=data)
    source = open_source(config)
    pictures = prepare(source.spread(count) if count else source, config, shape[1:], shape[0])
    return pictures.batch(np.arange(len(pictures)))


def save_grid(x, file):
    grid(to_pil(x[:GRID_PICTURES]), 8).save(file)


class Judge:
    def __init__(self, real):
        self.network = features.dinov2("facebook/dinov2-small", DEVICE, compute_dtype("auto", DEVICE), SIDE)
        self.real = self.network(real)

    def scores(self, x):
        """The Fréchet distance and the recall."""
        ours = self.network(x)
        return statistics.frechet_distance(ours, self.real), statistics.share_inside(self.real, ours)
