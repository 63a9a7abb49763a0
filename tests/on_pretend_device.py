"""The accelerator's branches. `test_devices.py` runs this file in a process of its own."""

import gc

import numpy as np
import pretend_device
import pytest
import torch
from pretend_device import memory, waits
from support import at_step, make_pipeline, quick_config, relative_error, seeded, whole_state, write_pictures

from ddpm_hf import DistillConfig, EvaluationConfig, InputError, create_unet, distill, evaluate, load_pipeline, train
from ddpm_hf.data.latents import Latents
from ddpm_hf.evaluation import guard
from ddpm_hf.models import augmentation
from ddpm_hf.training import copy_guard, denoising, distillation, guides
from ddpm_hf.training.step import Stepper

DEVICE = "pretend:0"
LATEST = {"resume_from_checkpoint": "latest"}


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    """No step may wait for the device, but where a teacher checks its weights for a pool, or views are encoded."""
    step, solve, fill = Stepper.step, distillation.DistillationTask._solve, Latents._fill

    def watched(self, *position):
        waits.clear()
        result = step(self, *position)
        assert not waits
        return result

    monkeypatch.setattr(Stepper, "step", watched)
    monkeypatch.setattr(distillation.DistillationTask, "_solve", lambda *given: (solve(*given), waits.clear())[0])
    monkeypatch.setattr(Latents, "_fill", lambda *given: (fill(*given), waits.clear())[0])
    monkeypatch.setattr(augmentation, "FIRST_EPOCH", 0.1)
    monkeypatch.setattr(denoising, "DRAWS", 4)
    monkeypatch.setattr(guard, "SAMPLING_STEPS", 1)
    monkeypatch.setattr(guard, "LEAST_SAMPLES", 2)
    monkeypatch.setattr(copy_guard, "LEAST_SAMPLES", 2)
    monkeypatch.setattr("ddpm_hf.training.denoising.MAX_REFERENCES", 4)
    monkeypatch.setattr(memory, "cap", float("inf"))
    with pretend_device.pretending():
        yield


def run(data, folder, size=8, channels=3, **options):
    torch.manual_seed(0)
    unet = create_unet("tiny", size, channels, block_out_channels=(8, 8), norm_num_groups=2)
    options = {"device": DEVICE, "model": None, "max_train_steps": 2, "mixed_precision": "no"} | options
    return train(quick_config(data, folder, **options), unet=unet)


def weights(folder, step):
    return torch.cat([value.flatten() for name, value in whole_state(folder, step).items() if "weights/" in name])


def test_the_device_catches_what_it_is_for():
    x = torch.ones(2, device=DEVICE)
    for mistake, cause in [(lambda: x + torch.ones(2), "on the CPU"), (x.double, "float64")]:
        with pytest.raises((RuntimeError, TypeError), match=cause):
            mistake()
    waits.clear()
    assert float(x.sum()) == 2 and waits


def test_training_resumes_and_follows_the_cpu(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(copy_guard, "LEAST_GAP", 1)
    monkeypatch.setattr(copy_guard, "FIRST_EPOCH", 0.1)
    options = {"class_conditional": True, "random_flip": True, "dropout": 0.0, "adam_epsilon": 1e-3}
    run(pictures, tmp_path / "cpu", device="cpu", **options)
    for steps in (1, 2):
        run(pictures, tmp_path / "device", max_train_steps=steps, **options, **LATEST)
    assert relative_error(weights(tmp_path / "device", 2), weights(tmp_path / "cpu", 2)) < 1e-3
    assert (tmp_path / "device/samples.png").exists() and "| Copies |" in (tmp_path / "device/README.md").read_text()


def test_fp16_pairs_latents_and_distillation(pictures, small_autoencoder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(distillation, "POOL_BATCHES", 1)
    run(
        write_pictures(tmp_path / "many", 100), tmp_path / "paired", condition_from="downscale2", mixed_precision="fp16"
    )
    run(pictures, tmp_path / "latent", 4, 4, autoencoder=small_autoencoder)
    config = DistillConfig(output_dir=tmp_path / "student", device=DEVICE, max_train_steps=2, train_batch_size=2)
    distill(tmp_path / "latent", config)
    assert load_pipeline(tmp_path / "student", device=DEVICE)().images[0].size == (8, 8)
    assert "Could not" not in caplog.text


def test_clusters_train_guide_and_teach(small_dino, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "POOL_BATCHES", 1)
    monkeypatch.setattr(guides, "FIRST_STEP", 1)
    options = {"clusters": True, "dinov2_model": small_dino}
    for steps in (1, 2):
        run(write_pictures(tmp_path / "many", 72), tmp_path / "run", max_train_steps=steps, **options, **LATEST)
    pipes = [load_pipeline(tmp_path / "run", device=device) for device in ("cpu", DEVICE)]
    assert pipes[0].clusters.offsets.any() and pipes[0].guide.fade
    np.testing.assert_allclose(*(pipe(2, seeded(), 3, "np", precision="fp32").images for pipe in pipes), atol=2e-3)
    config = DistillConfig(output_dir=tmp_path / "student", device=DEVICE, max_train_steps=1, train_batch_size=2)
    assert distill(tmp_path / "run", config).pipeline.clusters


def test_samplers_editing_tuning_and_scores_follow_the_cpu(pictures, small_dino):
    pipe = make_pipeline(["cat", "dog"], variance_type="learned_range")
    picture = np.full((8, 8, 3), 0.3)
    jobs = [{}, {"sampler": "ddpm"}, {"sampler": "ddim", "guidance_scale": 2}]
    jobs += [{"image": picture}, {"image": picture, "mask_image": np.tri(8), "resamples": 2}]
    config = {"metrics": "bpd,fd_dinov2,copies", "num_images": 4, "num_inference_steps": 1, "dinov2_model": small_dino}
    results = []
    for device in ("cpu", DEVICE):
        pipe.to(device)
        samples = [pipe(1, seeded(), 2, "np", precision="fp32", class_labels="dog", **job)[0] for job in jobs]
        scores = evaluate(pipe, EvaluationConfig(train_data_dir=pictures, device=device, precision="fp32", **config))
        results.append((np.stack(samples), [score["value"] for score in scores.values()]))
    np.testing.assert_allclose(results[1][0], results[0][0], atol=2e-3)
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-2)


def test_tuning(monkeypatch):
    monkeypatch.setattr("ddpm_hf.samplers.tuning.Reference.__init__.__defaults__", (10,))
    pipe = make_pipeline().to(DEVICE)
    assert pipe.tune([3], 16) and pipe(1, seeded(), 3).images


class TestCappedMemory:
    OPTIONS = {"size": 32, "train_batch_size": None, "augment": False, "adam_epsilon": 1e-3}

    def cap(self, extra):
        gc.collect()
        memory.cap, memory.refusals = memory.used + extra, 0

    def test_a_default_job_finishes_with_the_same_result(self, tmp_path, caplog):
        caplog.set_level("INFO")
        data = write_pictures(tmp_path / "data", 4, (32, 32))
        run(data, tmp_path / "roomy", **self.OPTIONS)
        self.cap(12e6)
        run(data, tmp_path / "tight", **self.OPTIONS)
        assert "To fit the memory, each batch of 16 runs in" in caplog.text and "Could not" not in caplog.text
        assert relative_error(weights(tmp_path / "tight", 2), weights(tmp_path / "roomy", 2)) < 1e-3

    def test_a_step_that_runs_out_goes_on_with_the_same_pictures_and_noise(self, tmp_path, caplog, monkeypatch):
        caplog.set_level("INFO")
        data = write_pictures(tmp_path / "data", 4, (32, 32))
        options = self.OPTIONS | {"train_batch_size": 8, "gradient_accumulation_steps": 2}
        run(data, tmp_path / "roomy", **options)
        at_step(monkeypatch, 2, lambda: self.cap(5e6))
        run(data, tmp_path / "tight", **options)
        assert "To fit the memory, each batch of 8 runs in" in caplog.text and "Could not" not in caplog.text
        assert relative_error(weights(tmp_path / "tight", 2), weights(tmp_path / "roomy", 2)) < 1e-3

    def test_activations_are_recomputed_if_one_picture_does_not_fit(self, tmp_path, caplog):
        caplog.set_level("INFO")
        data = write_pictures(tmp_path / "data", 1, (32, 32))
        options = self.OPTIONS | {"train_batch_size": 1, "max_train_steps": 1}
        self.cap(1.9e6)
        run(data, tmp_path / "run", **options)
        assert "activations are recomputed" in caplog.text
        self.cap(0.6e6)
        with pytest.raises(InputError, match="not even one picture"):
            run(data, tmp_path / "none", **options)

    def test_sampling_splits_its_batch(self):
        pipe = make_pipeline().to(DEVICE)
        expected = pipe(64, seeded(), 1, "np").images
        self.cap(1.2e6)
        np.testing.assert_allclose(pipe(64, seeded(), 1, "np").images, expected, atol=1e-4)
        assert memory.refusals
