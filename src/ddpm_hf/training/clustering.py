"""Grouping a run's pictures by their DINOv2 features."""

import logging
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from ..config.sampling import SMALL_DINO
from ..config.training import TrainConfig
from ..data.training_set import TrainingSet
from ..errors import InputError, flag
from ..evaluation.features import QUICK_DINO_SIDE, dinov2
from ..models.clusters import Clusters
from ..pipeline.pipeline import DDPMPipeline
from ..runs.names import STATE_TENSORS
from ..runtime.devices import bf16_or_fp32
from ..runtime.seeds import Purpose, addressed_generator
from .run import Run

logger = logging.getLogger(__name__)

STATE_KEY = "clusters/of_pictures"  # in a checkpoint's state, which is never published
# Both count distinct pictures. A smaller cluster would be learnt by heart long before the rest.
MEAN_SIZE = 32
LEAST_SIZE = 16
MAX_CLUSTERS = 128
ITERATIONS = 25


def with_clusters(data: TrainingSet, pipeline: DDPMPipeline, run: Run[TrainConfig]) -> TrainingSet:
    """Give each training picture its cluster, and a new model their offsets. Too few pictures get neither.

    A resumed run reads the clusters from its checkpoint, since other hardware rounds the features differently.
    Unless clusters were asked for by name, a run that cannot load DINOv2 goes on without them.
    """
    if pipeline.pairing:
        raise InputError(f"a paired picture's condition says more than a cluster; leave out {flag('clusters')}")
    if data.pictures.has_bands:
        raise InputError(f"clusters are found by a network for photographs, not bands; leave out {flag('clusters')}")
    if run.checkpoint:
        with safe_open(run.checkpoint / STATE_TENSORS, "np") as state:
            return replace(data, clusters=state.get_tensor(STATE_KEY)) if pipeline.clusters else data
    _, first, original = np.unique(data.pictures.hashes[data.indices], return_index=True, return_inverse=True)
    distinct = data.indices[first]
    labels = torch.from_numpy(data.pictures.labels[distinct]) * bool(pipeline.class_names)
    counts = cluster_counts(labels)
    features = _features(data, distinct, run) if counts else None
    if features is None:
        return data
    found, classes = run.processes.on_main(lambda: cluster_classes(features, labels, counts, run.config.seed))
    if not classes:
        return data
    of_pictures = np.full(len(data.pictures), -1)
    of_pictures[data.indices] = found.numpy()[original]
    pipeline.clusters = clusters = Clusters(len(classes), pipeline.unet.time_embedding.linear_2.out_features)
    clusters.sizes = torch.from_numpy(np.bincount(of_pictures[of_pictures >= 0]))
    clusters.classes = torch.tensor(classes)
    logger.info("Clusters: %d, of %d to %d pictures", len(classes), clusters.sizes.min(), clusters.sizes.max())
    return replace(data, clusters=of_pictures)


def _features(data: TrainingSet, indices: np.ndarray, run: Run[TrainConfig]) -> Tensor | None:
    """Return the features of some pictures, or None if any process cannot load the network."""
    config, processes = run.config, run.processes
    name = config.dinov2_model or SMALL_DINO
    failures = []
    try:
        network = dinov2(name, processes.device, bf16_or_fp32(processes.device), QUICK_DINO_SIDE, config.cache_dir)
    except InputError as error:
        failures.append(str(error))
    if failures := processes.gather(failures):
        if run.given.clusters or config.dinov2_model:
            raise InputError(f"{failures[0]}. To train without clusters, pass {flag('clusters', False)}")
        logger.warning("Training without clusters, which gives worse pictures: %s", failures[0])
        return None
    return network.of(data.pictures, indices, processes)


def cluster_counts(labels: Tensor) -> dict[int, int]:
    """Return how many clusters to look for in each class that has room for two."""
    size = max(MEAN_SIZE, len(labels) / MAX_CLUSTERS)
    counts = {label: int(pictures / size) for label, pictures in enumerate(labels[labels >= 0].bincount().tolist())}
    return {label: count for label, count in counts.items() if count > 1}


def cluster_classes(features: Tensor, labels: Tensor, counts: dict[int, int], seed: int) -> tuple[Tensor, list[int]]:
    """Cluster each class by itself. Returns each picture's cluster, or -1, and each cluster's class."""
    found = torch.full((len(labels),), -1)
    classes: list[int] = []
    for label, count in counts.items():
        own = k_means(features[labels == label], count, addressed_generator(Purpose.CLUSTERS, seed, label))
        if own.any():  # one cluster would say no more than the class
            found[labels == label] = len(classes) + own
            classes += [label] * (1 + int(own.max()))
    return found, classes


def k_means(features: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Number the rows of `features` by spherical k-means, with at most `count` clusters and none under `LEAST_SIZE`."""
    points = F.normalize(features - features.mean(0), dim=1)
    centres = points[torch.randperm(len(points), generator=generator)[:count]]
    for _ in range(ITERATIONS):
        nearest = (points @ centres.T).argmax(1)
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, nearest, points), dim=1)
    similarity = points @ centres.T
    while True:  # the smallest cluster's pictures go to their next nearest
        nearest = similarity.argmax(1)
        sizes = nearest.bincount(minlength=similarity.shape[1])
        if sizes.min() >= LEAST_SIZE or len(sizes) == 1:
            return nearest
        similarity = similarity[:, torch.arange(len(sizes)) != sizes.argmin()]
