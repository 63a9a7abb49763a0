"""The networks whose features the scores compare. Each takes pictures in [-1, 1]."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from ..config.sampling import PUBLISHED_DINO
from ..data.cache import Pictures
from ..errors import InputError, first_line, flag, require_extra
from ..images import to_pixels
from ..models.execution import fingerprint
from ..runtime.devices import autocast, exact_fp32
from ..runtime.graphs import Splitter
from ..runtime.names import locate
from ..runtime.processes import Processes

DINO_SIDE = 224  # as in Stein et al. 2023
QUICK_DINO_SIDE = 112  # which takes a quarter of the time
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
UNPUBLISHED = "{} is not known to be the published feature network"
INCEPTION_FEATURES = 2048  # then come the logits
PICTURES_AT_ONCE = 32


@dataclass(frozen=True)
class FeatureNetwork:
    """Turns pictures into features, (B, dimensions) on the host."""

    name: str
    identity: str  # changes whenever the features would
    caveats: list[str]  # how its features differ from those behind published scores
    encode: Callable[[Tensor], Tensor]  # of uint8 RGB, (B, 3, H, W)
    device: torch.device
    splitter: Splitter = field(default_factory=lambda: Splitter(PICTURES_AT_ONCE))

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1] == 4:  # over white, as pictures are read
            x = torch.lerp(torch.ones_like(x[:, :3]), x[:, :3], (x[:, 3:] + 1) / 2)
        pixels = to_pixels(x).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
        with exact_fp32(torch.float32, self.device):
            return self.splitter.run(lambda part: self.encode(part).float().cpu(), pixels)

    def of(self, pictures: Pictures, indices: np.ndarray, processes: Processes) -> Tensor:
        """Return the features of some pictures, sharing the work among the processes."""
        return processes.map(lambda batch: self(pictures.batch(batch)), indices, PICTURES_AT_ONCE, "Features")


def dinov2(
    name: str, device: torch.device, dtype: torch.dtype, side: int = DINO_SIDE, cache_dir: str | Path | None = None
) -> FeatureNetwork:
    """Load DINOv2, whose features are the class token of pictures resized to `side`."""
    from transformers import AutoModel

    name, is_local = locate(name, "DINOv2 model")
    try:
        model = AutoModel.from_pretrained(name, use_safetensors=True, cache_dir=cache_dir).eval()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {flag('dinov2_model')} {name}: {first_line(error)}") from error
    identity = f"{fingerprint(model)} {dtype} {side}"
    model.to(device)
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))

    def encode(pixels: Tensor) -> Tensor:
        # In 8 bits, as Pillow does it: the features notice the rounding.
        x = F.interpolate(pixels.cpu(), side, mode="bicubic", antialias=True).to(device) / 255
        with autocast(device, dtype):
            return model((x - mean) / std).pooler_output

    public_name = "a local DINOv2" if is_local else name
    public_name += "" if side == DINO_SIDE else f" at {side} pixels"
    caveats = [] if (name, side) == (PUBLISHED_DINO, DINO_SIDE) else [UNPUBLISHED.format(public_name)]
    if dtype != torch.float32:
        caveats.append("published features are computed in fp32, which the precision setting can ask for")
    return FeatureNetwork(public_name, identity, caveats, encode, device)


def inception(weights_file: str | Path | None, device: torch.device) -> FeatureNetwork:
    """Load torch-fidelity's port of the TensorFlow network behind published FID and Inception Scores."""
    require_extra("torch_fidelity", "inception")
    try:
        from torch_fidelity import feature_extractor_inceptionv3 as port

        if weights_file is None:
            weights = torch.hub.load_state_dict_from_url(port.URL_INCEPTION_V3, weights_only=True)
        elif str(weights_file).endswith(".safetensors"):
            weights = load_file(weights_file)
        else:
            weights = torch.load(weights_file, "cpu", weights_only=True)
        # The library would run any code in a user's file, so it gets only the tensors, through memory.
        torch.save(weights, tensors := io.BytesIO())
        tensors.seek(0)
        model = port.FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"], tensors).to(device)
    except Exception as error:  # the download, the file format and torchvision's import each fail their own way
        raise InputError(f"cannot load Inception (see {flag('inception_weights')}): {first_line(error)}") from error
    name = "inception-v3" if weights_file is None else "inception-v3 from a local file"
    caveats = [] if weights_file is None else [UNPUBLISHED.format(name)]
    return FeatureNetwork(name, fingerprint(model), caveats, lambda x: torch.cat(model(x.to(device)), dim=1), device)
