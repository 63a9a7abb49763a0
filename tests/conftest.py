import atexit
import gc
import logging
import os
import re
import shutil
import tempfile
from dataclasses import replace

import ddpm_hf  # noqa: F401 (it caps a timeout of the Hub's client, before that is imported)

# Set before the libraries read it. Downloaded models stay in the user's cache; all else is thrown away.
_HOME = tempfile.TemporaryDirectory(prefix="ddpm-hf-tests-")
_usual_home = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
os.environ.setdefault("HF_HUB_CACHE", os.path.join(_usual_home, "hub"))
os.environ["HF_HOME"] = _HOME.name
os.environ.pop("HF_TOKEN", None)

import pytest  # noqa: E402
import torch  # noqa: E402
from huggingface_hub import constants, hf_api  # noqa: E402
from loopback_hub import TOKEN, LoopbackHub  # noqa: E402
from support import TINY, make_pipeline, quick_config, write_pictures  # noqa: E402

from ddpm_hf import DDPMPipeline, train  # noqa: E402
from ddpm_hf.unet import PRESETS  # noqa: E402

# Hundreds of tests train `tiny` for a few steps, and few depend on its widths.
PRESETS["tiny"] = replace(TINY, widths=(8, 16, 16), groups=2)
gc.freeze()  # or each full collection would walk the libraries' objects
atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def full_width(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ("full_width", "slow", "gpu"))):
        monkeypatch.setitem(PRESETS, "tiny", TINY)


def pytest_configure(config):
    """All but the GPU tests pin the CPU, here and in the programs that they start."""
    os.environ["ACCELERATE_USE_CPU"] = str(config.option.markexpr != "gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (item.config.option.markexpr == "gpu" and torch.cuda.is_available()):
        pytest.skip("needs a CUDA device and `-m gpu`")


class _Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


@pytest.fixture(scope="session")
def _warnings():
    logging.getLogger("ddpm_hf").addHandler(handler := _Warnings())
    return handler.messages


@pytest.fixture(autouse=True)
def no_unexpected_warning(_warnings, request):
    """A warning means that an error was caught and the job went on, so a test must expect it."""
    yield
    expected = [marker.args[0] for marker in request.node.iter_markers("warns")]
    unexpected = [text for text in _warnings if not any(re.search(pattern, text) for pattern in expected)]
    _warnings.clear()
    assert not unexpected


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state()
    GradientState._reset_state()


@pytest.fixture
def pipe():
    return make_pipeline()


@pytest.fixture(scope="session")
def public_pipe():
    pipe = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Ten 8x8 pictures in each of two class folders."""
    folder = tmp_path_factory.mktemp("pictures")
    for seed, name in enumerate(("cat", "dog")):
        write_pictures(folder / name, 10, seed=seed)
    return folder


@pytest.fixture(scope="session")
def finished_run(pictures, tmp_path_factory):
    """Read it or copy it; do not change it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    train(quick_config(pictures, folder, checkpointing_steps=3))
    return folder


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LoopbackHub(tmp_path / "hub-home") as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def small_dino(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dino")
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56, initializer_range=0.5
    )
    Dinov2Model(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def small_autoencoder(tmp_path_factory):
    """Four latent channels at half the size."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("autoencoder")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=2).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nAn autoencoder.")
    return folder
