"""The networks whose features the scores compare. Each takes pictures in [-1, 1]."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from ..errors import InputError, first_line, require_extra
from ..execution import exact_fp32, fingerprint
from ..images import to_pixels
from .config import PUBLISHED_DINO

DINO_SIDE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INCEPTION_FEATURES = 2048  # then come the logits
PICTURES_AT_ONCE = 32


@dataclass(frozen=True)
class FeatureNetwork:
    name: str
    identity: str  # changes whenever the features would
    caveats: list[str]  # how its features differ from those behind published scores
    encode: Callable[[Tensor], Tensor]  # of uint8 RGB, (B, 3, H, W)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1] == 4:  # over white, as pictures are read
            x = torch.lerp(torch.ones_like(x[:, :3]), x[:, :3], (x[:, 3:] + 1) / 2)
        pixels = to_pixels(x).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
        with exact_fp32(torch.float32):
            return torch.cat([self.encode(part).float().cpu() for part in pixels.split(PICTURES_AT_ONCE)])


def dinov2(name: str, device: torch.device, dtype: torch.dtype) -> FeatureNetwork:
    """The class token of pictures resized to 224, as in Stein et al. 2023."""
    from transformers import AutoModel

    name = os.path.expanduser(name)
    try:
        model = AutoModel.from_pretrained(name, use_safetensors=True).eval()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load --dinov2_model {name}: {first_line(error)}") from error
    identity = f"{fingerprint(model)} {dtype}"
    model.to(device)
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))

    def encode(pixels: Tensor) -> Tensor:
        # In 8 bits, as Pillow does it: the features notice the rounding.
        x = F.interpolate(pixels.cpu(), DINO_SIDE, mode="bicubic", antialias=True).to(device) / 255
        with torch.autocast(device.type, dtype if dtype != torch.float32 else None, enabled=dtype != torch.float32):
            return model((x - mean) / std).pooler_output

    public_name = "a local DINOv2" if os.path.exists(name) else name
    caveats = _unless_published(public_name, name == PUBLISHED_DINO)
    if dtype != torch.float32:
        caveats.append("published features are computed in fp32, as with --precision fp32")
    return FeatureNetwork(public_name, identity, caveats, encode)


def _unless_published(name: str, is_published: bool) -> list[str]:
    return [] if is_published else [f"{name} is not known to be the published feature network"]


def inception(weights_file: str | Path | None, device: torch.device) -> FeatureNetwork:
    """torch-fidelity's port of the TensorFlow network behind published FID and Inception Scores."""
    require_extra("torch_fidelity", "inception")
    try:
        from torch_fidelity import feature_extractor_inceptionv3 as port

        if weights_file is None:
            weights = torch.hub.load_state_dict_from_url(port.URL_INCEPTION_V3, weights_only=True)
        elif str(weights_file).endswith(".safetensors"):
            weights = load_file(weights_file)
        else:
            weights = torch.load(weights_file, "cpu", weights_only=True)
        # The library's own way to read a file would run any code in it, so hand it the tensors.
        with patch.object(port, "load_state_dict_from_url", return_value=weights):
            model = port.FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"]).to(device)
    except Exception as error:  # the download, the file format and torchvision's import each fail their own way
        raise InputError(f"cannot load the Inception network (see --inception_weights): {first_line(error)}") from error
    name = "inception-v3" if weights_file is None else "inception-v3 from a local file"
    return FeatureNetwork(
        name,
        fingerprint(model),
        _unless_published(name, weights_file is None),
        lambda x: torch.cat(model(x.to(device)), dim=1),
    )
