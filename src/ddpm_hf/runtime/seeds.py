"""Randomness by address: a draw follows from what it is for and where it falls, so no state is stored."""

from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """Checkpoints and published seeds depend on these numbers."""

    WEIGHTS = 1
    ORDER = 2
    TIMESTEPS = 3
    NOISE = 4
    HELD_OUT = 5
    SAMPLE = 6
    BOUND = 7
    REFERENCES = 8
    CLASS_SAMPLE = 9
    AUGMENTATION = 10
    TRAJECTORIES = 11
    MOSAICS = 12
    CLUSTERS = 13
    VIEWS = 14


def addressed_seed(purpose: Purpose, seed: int, *place: int) -> int:
    # The seed goes last because a large one takes two words, which would shift what follows.
    return int(np.random.SeedSequence([purpose, *place, seed]).generate_state(1, np.uint64)[0] >> 1)


def addressed_generator(purpose: Purpose, seed: int, *place: int) -> torch.Generator:
    """Return a generator on the CPU, so that a seed gives the same draws on every device."""
    return torch.Generator().manual_seed(addressed_seed(purpose, seed, *place))
