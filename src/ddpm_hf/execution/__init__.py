"""The fast way to run a stock `UNet2DModel`: the same function of the same parameters, for less work."""

from .hardware import best_device, compute_dtype, repays_compiling
from .inference import Network, NetworkCache, fingerprint
from .memory import reusing_memory
from .trainable import TrainableUNet, channels_last

__all__ = [
    "Network",
    "NetworkCache",
    "TrainableUNet",
    "best_device",
    "channels_last",
    "compute_dtype",
    "fingerprint",
    "repays_compiling",
    "reusing_memory",
]
