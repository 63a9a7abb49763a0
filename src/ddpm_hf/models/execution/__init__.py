"""The fast way to run a stock `UNet2DModel`: the same function of the same parameters, for less work."""

from .inference import Network, NetworkCache, fingerprint
from .support import device_of
from .trainable import TrainableUNet, lay_out, optimize_unet

__all__ = ["Network", "NetworkCache", "TrainableUNet", "device_of", "fingerprint", "lay_out", "optimize_unet"]
