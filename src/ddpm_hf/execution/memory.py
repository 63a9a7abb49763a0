"""Keeping freed memory for the next step.

glibc hands large blocks back to the system, so each step of a CPU job would fault its activations in afresh.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# mallopt(3)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# Where glibc's self-adjusting thresholds end up once large blocks have been freed.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}

_jobs: list[None] = []  # they nest: training samples its previews


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    _jobs.append(None)
    _set(KEEPING)
    try:
        yield
    finally:
        _jobs.pop()
        if not _jobs:
            _set(USUAL)
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(USUAL[M_TRIM_THRESHOLD]))


def _set(policy: dict[int, int]) -> None:
    for parameter, value in policy.items():
        ctypes.CDLL(None).mallopt(parameter, value)
