"""Sample quality: samples against real pictures, in the features of one or two networks."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..config.sampling import DINO_METRICS, INCEPTION_METRICS, PUBLISHED_DINO, EvaluationConfig
from ..data.cache import Pictures
from ..errors import InputError
from ..images import grid, to_pil
from ..runs.names import NEAREST
from ..runs.pictures import write_grid
from ..runtime.devices import compute_dtype
from ..runtime.exits import Extras
from ..runtime.processes import Processes
from ..runtime.storage import cache_root, new_cache_folder
from . import statistics
from .copies import COPY_RATIOS, CopyDetector
from .features import DINO_SIDE, INCEPTION_FEATURES, QUICK_DINO_SIDE, FeatureNetwork, dinov2, inception
from .samples import Measured, Samples, Scoring

PUBLISHED_COUNT = 50_000
OWN_PROTOCOL = ("precision", "recall", "nearest", "class_accuracy")
GRID_ROWS = 8
GRID_NEIGHBOURS = 5
Networks = list[tuple[FeatureNetwork, list[str]]]


def load_networks(config: EvaluationConfig, device: torch.device, has_classes: bool) -> Networks:
    """Load each network that is needed, with the metrics that it serves."""
    networks = []
    if names := [name for name in config.names if name in INCEPTION_METRICS]:
        networks.append((inception(config.inception_weights, device), names))
    if names := [name for name in config.names if name in DINO_METRICS and (has_classes or name != "class_accuracy")]:
        dtype = compute_dtype(config.precision, device)
        side = DINO_SIDE if config.metrics else QUICK_DINO_SIDE
        networks.append((dinov2(config.dinov2_model or PUBLISHED_DINO, device, dtype, side), names))
    return networks


def real_features(
    network: FeatureNetwork, real: Pictures, cache_dir: str | Path | None, processes: Processes
) -> Tensor:
    """Return the features of the real pictures, from the cache if it has them."""
    key = xxhash.xxh3_128_hexdigest(f"{real.digest} {real.shape} {network.identity}".encode())
    folder = cache_root(cache_dir) / "features" / key

    def read() -> np.ndarray | None:
        with suppress(OSError, SafetensorError):
            return load_file(folder / "features.safetensors")["features"].numpy()
        return None

    if (cached := processes.on_main(read)) is not None:
        return torch.from_numpy(cached)
    features = network.of(real, np.arange(len(real)), processes)
    if processes.is_main:
        with Extras().attempt("cache the real features", OSError), new_cache_folder(folder) as staging:
            save_file({"features": features}, staging / "features.safetensors")
    return features


def score_samples(
    scoring: Scoring, samples: Samples, searched: Pictures, real: Pictures, networks: Networks
) -> Measured:
    """Look for copies among all of `searched`, and measure the metrics of `networks` against the `real` ones.

    For a summary, as many real pictures as there are samples are set apart and scored as the samples are.
    """
    config, processes = scoring.config, scoring.processes
    if networks and real.has_bands:
        raise InputError(f"{networks[0][1][0]} judges photographs, and cannot score bands of data; `copies` can")
    # A picture's duplicate would be its nearest neighbour, at a distance of nothing.
    usable = len(real.distinct) if {*OWN_PROTOCOL} & {name for _, names in networks for name in names} else len(real)
    if networks and min(samples.count, usable) <= statistics.NEIGHBOURS:
        raise InputError(f"scores need at least 4 samples and 4 distinct pictures; got {samples.count} and {usable}")
    detector = CopyDetector(searched.views(), searched.distinct) if "copies" in config.names else None

    def job(numbers: np.ndarray) -> Tensor:
        x = samples.batch(numbers)
        return torch.cat([network(x) for network, _ in networks] + ([detector.ratios(x)] if detector else []), dim=1)

    of_real = [real_features(network, real, config.cache_dir, processes) for network, _ in networks]
    widths = [features.shape[1] for features in of_real] + ([len(COPY_RATIOS)] if detector else [])
    rows = processes.map(job, np.arange(samples.count), samples.batch_size, "Samples")
    of_samples = rows.split(widths, 1)
    about = {"count": samples.count, **samples.origin}
    scores = {}
    if detector:
        verdict = detector.judge(of_samples[-1])
        measured: dict[str, Any] = {"value": verdict.share, "chance": verdict.chance, "is_copying": verdict.is_copying}
        scores["copies"] = measured | about | {"real_count": len(searched)}
        scores["copies"] |= scoring.noise(lambda kept: detector.judge(of_samples[-1][kept]).share, samples.count)
    for (network, names), theirs, ours in zip(networks, of_real, of_samples):
        for name in names:
            measure, measured = _scorer(name, scoring, samples, real, ours, theirs)
            measured["value"] = measure(torch.ones(len(ours), dtype=torch.bool))
            measured |= scoring.noise(measure, len(ours))
            caveats = find_caveats(name, network, min(samples.count, len(real)))
            note = f"Not comparable with published scores: {'; '.join(caveats)}" if caveats else None
            method = {"real_count": len(real), "feature_network": network.name, "comparable": not caveats, "note": note}
            scores[name] = {"value": None} | about | method | measured
    return scores


def _scorer(
    name: str, scoring: Scoring, samples: Samples, real: Pictures, ours: Tensor, theirs: Tensor
) -> tuple[Callable[[Tensor], float], dict[str, Any]]:
    """Return a function that scores the samples that a mask keeps, and what else there is to say of the metric."""
    theirs = theirs[real.distinct] if name in OWN_PROTOCOL else theirs
    about: dict[str, Any] = {}
    if name == "nearest":
        ratios, sheet = _nearest(samples, real, ours, theirs, scoring.config, scoring.processes.is_main)
        return lambda kept: float(ratios[kept].median()), {"sheet": sheet}
    if name == "class_accuracy":
        asked, labels = torch.as_tensor(samples.labels), torch.from_numpy(real.labels[real.distinct])
        theirs, labels = theirs[labels >= 0], labels[labels >= 0]
        is_right = (statistics.classify(ours, theirs, labels) == asked).float()
        floor = (statistics.classify(theirs, theirs, labels, leave_out=True) == labels).float().mean()
        return lambda kept: float(is_right[kept & (asked >= 0)].mean()), {"floor": float(floor)}
    if scoring.config.metrics is None:
        order = torch.randperm(len(theirs), generator=torch.Generator().manual_seed(0))
        apart, theirs = theirs[order[: len(ours)]], theirs[order[len(ours) :]]
        about = {"floor": _measure(name, apart, theirs), "real_count": len(theirs)}
    return lambda kept: _measure(name, ours[kept], theirs), about


def find_caveats(metric: str, network: FeatureNetwork, count: int) -> list[str]:
    """List why a score cannot be compared with published ones."""
    caveats = list(network.caveats)
    if count < PUBLISHED_COUNT:
        caveats.append(f"published scores use {PUBLISHED_COUNT:,} samples and as many real pictures")
    if metric in OWN_PROTOCOL:
        caveats.append(f"{metric} follows no published protocol here")
    return caveats


def _measure(name: str, ours: Tensor, theirs: Tensor) -> float:
    if name == "is":
        return statistics.inception_score(ours[:, INCEPTION_FEATURES:])
    if name in INCEPTION_METRICS:
        ours, theirs = ours[:, :INCEPTION_FEATURES], theirs[:, :INCEPTION_FEATURES]
    if name in ("fid", "fd_dinov2"):
        return statistics.frechet_distance(ours, theirs)
    if name in ("kid", "kid_dinov2"):
        return statistics.kernel_distance(ours, theirs)
    return statistics.share_inside(ours, theirs) if name == "precision" else statistics.share_inside(theirs, ours)


def _nearest(
    samples: Samples, real: Pictures, ours: Tensor, theirs: Tensor, config: EvaluationConfig, draws: bool
) -> tuple[Tensor, str | None]:
    """Return each sample's distance from the data, 0 for a copy and near 1 if new, and a grid of likeliest copies."""
    distances, neighbours = statistics.nearest(ours, theirs, GRID_NEIGHBOURS)
    among_real = statistics.nearest(theirs, theirs, 2)[0][:, 1].median().clamp(min=1e-12)
    suspects, file = distances[:, 0].argsort()[:GRID_ROWS], None
    if draws:
        with Extras().attempt(f"write {NEAREST}", (OSError, InputError)):
            drawn = samples.batch(suspects.numpy()).cpu()
            shown = real.distinct[neighbours[suspects].numpy()]
            rows = [torch.cat([x[None], real.batch(indices)]) for x, indices in zip(drawn, shown)]
            file = str(write_grid(grid(to_pil(torch.cat(rows)), len(rows[0])), config.output_dir, NEAREST))
    return distances[:, 0] / among_real, file
