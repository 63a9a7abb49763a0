"""Distances between two sets of features, each (count, dimensions), and between pictures and their truths."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# As in torch-fidelity, and in the papers that the functions name.
KID_SUBSETS = 100
KID_SUBSET_SIZE = 1000
NEIGHBOURS = 3
INCEPTION_SPLITS = 10
VOTERS = 5
LEAST_ERROR = 1e-10  # so that a perfect picture has a finite score
SSIM_SIDE, SSIM_SIGMA, SSIM_CONSTANTS = 11, 1.5, (0.01**2, 0.03**2)
ROWS_AT_ONCE = 1024  # 200 MB of distances to 50,000 others


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to each (Heusel et al. 2017)."""
    a, b = a.double(), b.double()
    spread_a, spread_b = a.T.cov(), b.T.cov()
    # tr √(AB) = tr √(√A B √A), which is symmetric, and so stable when there are few samples.
    values, vectors = torch.linalg.eigh(spread_a)
    root = vectors * values.clamp(min=0).sqrt()
    overlap = torch.linalg.eigvalsh(root.T @ spread_b @ root).clamp(min=0).sqrt().sum()
    return max(0.0, float((a.mean(0) - b.mean(0)).square().sum() + spread_a.trace() + spread_b.trace() - 2 * overlap))


def kernel_distance(a: Tensor, b: Tensor) -> float:
    """Return KID (Bińkowski et al. 2018): the unbiased MMD² under a cubic kernel, averaged over random subsets."""
    generator = torch.Generator().manual_seed(0)

    def mean_kernel(x: Tensor, y: Tensor) -> Tensor:
        kernel = (x @ y.T / x.shape[1] + 1) ** 3
        return (kernel.sum() - kernel.trace()) / (len(x) * (len(x) - 1)) if x is y else kernel.mean()

    estimates = []
    for _ in range(1 if max(len(a), len(b)) <= KID_SUBSET_SIZE else KID_SUBSETS):
        x, y = (full[torch.randperm(len(full), generator=generator)[:KID_SUBSET_SIZE]].double() for full in (a, b))
        estimates.append(mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y))
    return float(torch.stack(estimates).mean())


def inception_score(logits: Tensor) -> float:
    """Return exp E KL(p(y | x) ‖ p(y)), averaged over ten splits (Salimans et al. 2016)."""
    splits = max(1, min(INCEPTION_SPLITS, len(logits) // INCEPTION_SPLITS))
    scores = []
    # Interleaved, because samples may come sorted by class.
    for part in (logits[start::splits].double().softmax(1) for start in range(splits)):
        scores.append((torch.xlogy(part, part) - torch.xlogy(part, part.mean(0))).sum(1).mean().exp())
    return float(torch.stack(scores).mean())


def _distances(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    return (torch.cdist(rows, b) for rows in a.split(ROWS_AT_ONCE))


def nearest(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances from each row of `a` to its nearest rows of `b`, and their indices."""
    found = [block.topk(min(count, len(b)), largest=False) for block in _distances(a, b)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def classify(points: Tensor, known: Tensor, labels: Tensor, leave_out: bool = False) -> Tensor:
    """Return the label that most of each point's nearest `known` rows have. Of tied labels, the nearest wins.

    With `leave_out` the points are the known rows themselves, and none votes for its own label.
    """
    votes = labels[nearest(points, known, VOTERS + leave_out)[1][:, int(leave_out) :]]
    support = (votes[:, :, None] == votes[:, None, :]).sum(2)
    return votes.gather(1, support.argmax(1, keepdim=True))[:, 0]


def share_inside(points: Tensor, manifold: Tensor) -> float:
    """Return the share of `points` in some ball that reaches from a row of `manifold` to its third neighbour.

    Samples inside the data is precision; data inside the samples is recall (Kynkäänniemi et al. 2019).
    """
    radii = nearest(manifold, manifold, NEIGHBOURS + 1)[0][:, -1]
    return float(torch.cat([(block <= radii).any(1) for block in _distances(points, manifold)]).float().mean())


def psnr(x: Tensor, truths: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio, (B,) in decibels, for pictures in [-1, 1]."""
    error = (x.clamp(-1, 1) - truths).square().flatten(1).mean(1)
    return 10 * torch.log10(4 / error.clamp(min=LEAST_ERROR))


def ssim(x: Tensor, truths: Tensor) -> Tensor:
    """Return the structural similarity (Wang et al. 2004), (B,), for pictures in [-1, 1], averaged over channels."""
    side = min(SSIM_SIDE, *x.shape[2:])
    weights = (-((torch.arange(side) - (side - 1) / 2) / SSIM_SIGMA).square() / 2).softmax(0)

    def local_mean(values: Tensor) -> Tensor:
        planes = values.flatten(0, 1)[:, None]
        return F.conv2d(F.conv2d(planes, weights.view(1, 1, -1, 1)), weights.view(1, 1, 1, -1)).view(len(x), -1)

    a, b = (x.clamp(-1, 1) + 1) / 2, (truths + 1) / 2
    mean_a, mean_b = local_mean(a), local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    brightness = (2 * product + SSIM_CONSTANTS[0]) / (squares + SSIM_CONSTANTS[0])
    covariance, variances = local_mean(a * b) - product, local_mean(a * a + b * b) - squares
    return (brightness * (2 * covariance + SSIM_CONSTANTS[1]) / (variances + SSIM_CONSTANTS[1])).mean(1)
