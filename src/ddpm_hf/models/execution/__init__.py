"""The fast way to run a stock `UNet2DModel`: the same function of the same parameters, for less work."""

from .graphs import Graph
from .inference import Network, NetworkCache, fingerprint
from .support import device_of
from .trainable import TrainableUNet, lay_out

__all__ = ["Graph", "Network", "NetworkCache", "TrainableUNet", "device_of", "fingerprint", "lay_out"]
