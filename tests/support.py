"""Small models, pictures and runs for the tests."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from ddpm_hf import DataConfig, DDPMPipeline, DDPMScheduler, TrainConfig, create_unet
from ddpm_hf.cli import main
from ddpm_hf.data import cache
from ddpm_hf.data.sources import open_source
from ddpm_hf.models.classes import with_classes
from ddpm_hf.training.step import Stepper
from ddpm_hf.unet import PRESETS

ROOT = Path(__file__).parent.parent
TINY = PRESETS["tiny"]  # as users have it; see conftest.py
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def randomise(unet, seed=0):
    """Fresh networks output zero, which would hide any mistake."""
    generator = seeded(seed)
    with torch.no_grad():
        for name, parameter in unet.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            scale = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.copy_(noise * scale + ("norm" in name and name.endswith("weight")))
    return unet.eval()


def make_pipeline(classes=None, channels=3, **scheduler):
    learned = scheduler.get("variance_type", "").startswith("learned")
    unet = create_unet("tiny", 8, channels, channels * (1 + learned), block_out_channels=(16, 16))
    settings = {"num_train_timesteps": 50, "beta_end": 0.3, "prediction_type": "v_prediction"} | scheduler
    pipe = DDPMPipeline(randomise(with_classes(unet, classes) if classes else unet), DDPMScheduler(**settings))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def random_pixels(size=(8, 8), channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size, channels), dtype=np.uint8).squeeze()


def write_pictures(folder, count, size=(8, 8), channels=3, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.fromarray(random_pixels(size, channels, [seed, number])).save(folder / f"{number:03d}.png")
    return folder


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def read(**options):
    """The pictures as training would have them."""
    config = DataConfig(**options)
    source = open_source(config)
    return cache.prepare(source, config, cache.choose_size(source, config), config.channels)


def pixels_of(**options):
    pictures = read(**options)
    return pictures.pixels(np.arange(len(pictures))).numpy().astype(int)


def quick_config(pictures, output_dir, **options):
    defaults = {"model": "tiny", "max_train_steps": 6, "train_batch_size": 8, "eval_batch_size": 2}
    return TrainConfig(train_data_dir=pictures, output_dir=output_dir, ddpm_num_inference_steps=2, **defaults | options)


def quick_flags(pictures, output_dir, **options):
    config, default = quick_config(pictures, output_dir, **options), TrainConfig(train_data_dir="none")
    changed = {name: value for name, value in vars(config).items() if value != getattr(default, name)}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in changed.items()]


def at_step(monkeypatch, step, action):
    """Call `action` just before that step."""
    original = Stepper.step

    def watched(self, number, *rest):
        if number == step:
            action()
        return original(self, number, *rest)

    monkeypatch.setattr(Stepper, "step", watched)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_of(model):
    return json.loads((model / "unet/config.json").read_text())["_ddpm_hf"]["training"]["steps"]


def whole_state(run, step):
    """The average, the raw weights and the optimizers' statistics."""
    folder = Path(run) / f"checkpoint-{step}"
    return load_file(folder / WEIGHTS) | load_file(folder / "training_state.safetensors")


def relative_error(ours, theirs):
    return float((ours - theirs).detach().norm() / theirs.detach().norm())


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def cli(*words):
    """The JSON that a command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


def refusal(capsys, *words):
    """The one line that a command fails with."""
    assert main([*map(str, words)]) != 0
    lines = capsys.readouterr().err.splitlines()
    assert lines[-1].startswith("ddpm-hf: ") or "ddpm-hf: " in lines[-1].rpartition("\r")[2]
    return lines[-1]


def python(*words, env=None, cwd=None, check=True):
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not check or done.returncode == 0, done.stderr[-3000:]
    assert "going on without" not in done.stderr.lower(), done.stderr[-3000:]
    return done


def two_processes(*words, synchronised=True):
    launcher = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1 --main_process_port 0"
    env = (
        {"ACCELERATE_USE_CPU": "true"} if synchronised else {"ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": ""}
    )
    return python(*launcher.split(), *words, env=env, check=synchronised)
