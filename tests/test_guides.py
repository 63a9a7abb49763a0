"""Autoguidance by an earlier state of the run."""

import copy
import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import WEIGHTS, assert_identical, cli, make_pipeline, quick_config, randomise, seeded, whole_state

from ddpm_hf import DDPMPipeline, InputError, load_pipeline, push, train
from ddpm_hf.evaluation.guard import CopyCheck
from ddpm_hf.models.guide import Guide
from ddpm_hf.models.info import Verdict
from ddpm_hf.training import copy_guard, guides
from ddpm_hf.training.step import Stepper

GUIDE = "guide/diffusion_pytorch_model.safetensors"
LATEST = {"resume_from_checkpoint": "latest"}
EXACT = {"output_type": "np", "precision": "fp32"}


@pytest.fixture(autouse=True)
def early_guides(monkeypatch):
    monkeypatch.setattr(guides, "FIRST_STEP", 1)


def with_guide(pipe):
    pipe.guide = Guide(randomise(copy.deepcopy(pipe.unet), seed=1), 512)
    return pipe


def drawn(pipe, **options):
    return pipe(2, seeded(), 4, **EXACT, **options).images


def test_it_extrapolates_the_mean_and_leaves_a_learned_variance_alone():
    pipe = with_guide(make_pipeline(["cat", "dog"], variance_type="learned_range"))
    x, labels = torch.randn(2, 3, 8, 8, generator=seeded()), torch.arange(2)
    with torch.no_grad():
        final, early = (unet(x, 7, labels).sample for unet in (pipe.unet, pipe.guide.unet))
    expected = torch.cat([torch.lerp(early, final, 3.0)[:, :3], final[:, 3:]], dim=1)
    ours = pipe.denoiser(2, "fp32", ["cat", "dog"], autoguidance_scale=3.0)(x, 7)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_only_the_fast_sampler_is_guided_by_default_and_never_the_bound():
    plain, guided = make_pipeline(), with_guide(make_pipeline())
    assert np.array_equal(drawn(guided), drawn(guided, autoguidance_scale=2.5))
    assert np.abs(drawn(guided) - drawn(plain)).mean() > 0.01
    assert np.array_equal(drawn(guided, autoguidance_scale=1), drawn(plain))
    for sampler in ("ddpm", "ddim"):
        assert np.array_equal(drawn(guided, sampler=sampler), drawn(plain, sampler=sampler))
    assert guided.bits_per_dim(drawn(plain)).bpd == plain.bits_per_dim(drawn(plain)).bpd
    with pytest.raises(InputError, match="autoguidance_scale needs a model with a guide"):
        drawn(plain, autoguidance_scale=2)


def test_a_fit_holds_only_for_the_guidance_that_it_was_made_with():
    pipe = with_guide(make_pipeline())
    before = drawn(pipe), drawn(pipe, autoguidance_scale=1)
    assert pipe.tune([4], 8, precision="fp32")
    assert not np.array_equal(drawn(pipe), before[0])
    assert np.array_equal(drawn(pipe, autoguidance_scale=1), before[1])


@pytest.mark.warns("guide cannot be loaded")
def test_it_travels_with_the_model_and_stock_diffusers_passes_it_by(tmp_path, hub, caplog):
    pipe = with_guide(make_pipeline())
    pipe.save_pretrained(tmp_path / "model")
    expected = drawn(pipe)
    push(tmp_path / "model", "me/guided")
    assert str(tmp_path).encode() not in hub.files["me/guided"]["guide/config.json"]
    for location in (tmp_path / "model", "me/guided"):
        stock = diffusers.DiffusionPipeline.from_pretrained(location)
        assert stock.components.keys() == {"unet", "scheduler"}
        np.testing.assert_allclose(drawn(load_pipeline(location)), expected, atol=1e-3)
    np.testing.assert_allclose(drawn(copy.deepcopy(pipe)), expected, atol=1e-3)
    assert DDPMPipeline.from_pretrained(tmp_path / "model", unet=stock.unet).guide is None

    stock.save_pretrained(tmp_path / "resaved")
    assert load_pipeline(tmp_path / "resaved").guide is None and "samples without" in caplog.text
    push(tmp_path / "resaved", "me/guided", hub_overwrite=True)
    assert GUIDE not in hub.files["me/guided"]


def test_the_cards_snippet_is_guided_too(tmp_path, hub, monkeypatch):
    with_guide(make_pipeline(num_train_timesteps=1000, beta_end=0.02)).save_pretrained(tmp_path / "model")
    push(tmp_path / "model", "me/guided")
    card = hub.files["me/guided"]["README.md"].decode()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "randn", lambda *shape, randn=torch.randn, **_: randn(1, 3, 8, 8, generator=seeded()))
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], scope := {})
    ours = load_pipeline("me/guided").with_parts(scheduler=scope["pipe"].scheduler)
    expected = ours(1, None, 20, latents=torch.randn(), autoguidance_scale=2.5, **EXACT).images[0]
    assert np.abs(np.array(scope["image"]) / 255 - expected).max() < 2 / 255
    assert "after 512 steps" in card


def test_a_latent_runs_guide_falls_further_behind(monkeypatch):
    monkeypatch.undo()
    pixels, latents = ([step for step in range(40_000) if guides.is_kept_step(step, kind)] for kind in (False, True))
    assert pixels == [2**power for power in range(8, 16)] and latents == [256, 512, 1024, 2048, 8192, 32_768]


def test_a_run_keeps_its_average_of_the_kept_step_before_the_last(pictures, tmp_path):
    train(quick_config(pictures, tmp_path / "whole", max_train_steps=9, checkpointing_steps=2))
    for steps in (3, 4, 9):
        train(quick_config(pictures, tmp_path / "run", max_train_steps=steps, **LATEST))
    assert_identical(whole_state(tmp_path / "run", 9), whole_state(tmp_path / "whole", 9))
    for model, step in (("run", 4), ("whole", 4), ("whole/checkpoint-6", 2)):
        assert_identical(
            load_file(tmp_path / model / GUIDE), load_file(tmp_path / f"whole/checkpoint-{step}" / WEIGHTS)
        )
    assert cli("sample", tmp_path / "run", "--num_images=1", "--autoguidance_scale=2", "--output_dir", tmp_path / "out")

    train(quick_config(pictures, tmp_path / "run", max_train_steps=10, autoguidance=False, **LATEST))
    assert load_pipeline(tmp_path / "run").guide is None and not (tmp_path / "run" / GUIDE).exists()
    assert train(quick_config(pictures, tmp_path / "paper", max_train_steps=2, recipe="paper")).pipeline.guide is None


def test_a_fine_tune_is_guided_by_its_source_unless_that_may_copy(finished_run, pictures, tmp_path):
    def fine_tune(name, source, steps, **options):
        options |= {"model": None, "pretrained_model_name_or_path": source, "max_train_steps": steps}
        return train(quick_config(pictures, tmp_path / name, **options, **LATEST)).pipeline.guide

    for steps in (2, 5):
        assert fine_tune("checked", finished_run, steps).steps == 0
        assert_identical(load_file(tmp_path / "checked" / GUIDE), load_file(finished_run / WEIGHTS))
    assert "before fine-tuning" in (tmp_path / "checked/README.md").read_text()
    assert fine_tune("unchecked", finished_run / "checkpoint-3", 4).steps == 2
    assert fine_tune("paired", finished_run, 2, condition_from="grey") is None


def test_an_earlier_state_is_exported_with_the_guide_that_it_was_checked_with(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(copy_guard, "LEAST_GAP", 1)
    monkeypatch.setattr(copy_guard, "FIRST_EPOCH", 0.1)
    checked = {}

    steps, take = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self, *at: steps.append(at[0]) or take(self, *at))

    def measure(self, pipeline, count):
        step, guide = steps[-1], pipeline.guide
        checked[step] = guide and guide.steps
        return Verdict(0.5 * (step >= 4), 0.0, count, step >= 4)

    monkeypatch.setattr(CopyCheck, "measure", measure)
    train(quick_config(pictures, tmp_path / "run", max_train_steps=5, checkpointing_steps=1))
    shutil.copytree(tmp_path / "run/checkpoint-5", tmp_path / "moved/checkpoint-5")
    train(quick_config(pictures, tmp_path / "moved", max_train_steps=6, **LATEST))
    assert (checked[3], checked[4], load_pipeline(tmp_path / "moved").guide.steps) == (1, 2, 1)
    assert_identical(load_file(tmp_path / "moved" / GUIDE), load_file(tmp_path / "run/checkpoint-1" / WEIGHTS))
