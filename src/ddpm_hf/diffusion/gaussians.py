"""Diagonal Gaussians: sampling, KL divergence and the discretised decoder."""

from typing import NamedTuple

import torch
from torch import Tensor

HALF_BIN = 1 / 255


def log_ndtr(x: Tensor) -> Tensor:
    """Return log Φ. MPS has no kernel for it, and other accelerators are not known to."""
    if x.device.type in ("cpu", "cuda"):
        return torch.special.log_ndtr(x)
    return torch.special.log_ndtr(x.cpu()).to(x.device)


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + torch.exp(0.5 * self.log_variance) * noise

    def kl(self, other: "Gaussian") -> Tensor:
        """Return KL(self ‖ other) in nats, for each element."""
        log_ratio = self.log_variance - other.log_variance
        distance = (self.mean - other.mean) ** 2 * torch.exp(-other.log_variance)
        return 0.5 * (torch.expm1(log_ratio) - log_ratio + distance)

    def log_bin_mass(self, x: Tensor) -> Tensor:
        """Return the log of the mass on the 8-bit bin around x. The end bins reach to infinity (eq. 13)."""
        inverse_std = torch.exp(-0.5 * self.log_variance)
        low = (x - HALF_BIN - self.mean) * inverse_std
        high = (x + HALF_BIN - self.mean) * inverse_std
        # Mirror every bin into the left tail, where log Φ keeps its precision.
        centre, half_width = -(low + high).abs() / 2, HALF_BIN * inverse_std
        near = log_ndtr(centre + half_width)
        far = log_ndtr(centre - half_width)
        inner = near + torch.log(-torch.expm1((far - near).clamp(max=-1e-12)))
        darkest, brightest = log_ndtr(high), log_ndtr(-low)
        return torch.where(x < HALF_BIN - 1, darkest, torch.where(x > 1 - HALF_BIN, brightest, inner))
