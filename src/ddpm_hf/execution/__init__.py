"""The fast way to run a stock `UNet2DModel`: the same function of the same parameters, for less work."""

from .graphs import Graph
from .hardware import best_device, compute_dtype, exact_fp32
from .inference import Network, NetworkCache, fingerprint
from .memory import reusing_memory
from .trainable import TrainableUNet, lay_out

__all__ = [
    "Graph",
    "Network",
    "NetworkCache",
    "TrainableUNet",
    "best_device",
    "compute_dtype",
    "exact_fp32",
    "fingerprint",
    "lay_out",
    "reusing_memory",
]
