"""Latent models: pictures in, pictures out."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_identical, cli, quick_config, refusal, seeded, whole_state, write_pictures

from ddpm_hf import InputError, load_pipeline, push, train
from ddpm_hf.data import latents
from ddpm_hf.models import augmentation, autoencoder
from ddpm_hf.training.denoising import DenoisingTask
from ddpm_hf.training.trainer import Trainer


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed, name in enumerate(("cat", "dog")):
        write_pictures(folder / name, 6, (16, 16), seed=seed)
    return folder


@pytest.fixture(scope="module")
def latent_run(photos, small_autoencoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent") / "run"
    train(quick_config(photos, folder, autoencoder=small_autoencoder, checkpointing_steps=3))
    return folder


@pytest.fixture
def in_fp32(monkeypatch):
    monkeypatch.setattr(autoencoder, "bf16_or_fp32", lambda device: torch.float32)


def test_stock_diffusers_makes_the_same_pictures_from_a_folder_and_a_repository(latent_run, hub, in_fp32):
    for location in (latent_run, latent_run / "checkpoint-6", push(latent_run, "me/latent")):
        stock = diffusers.DiffusionPipeline.from_pretrained(location)
        theirs = stock(2, seeded(), num_inference_steps=5, output_type="np").images
        assert type(stock).__name__ == "LDMPipeline" and theirs.shape == (2, 16, 16, 3)
    pipe = load_pipeline("me/latent")
    stock.scheduler = pipe.scheduler = diffusers.DDIMScheduler.from_config(stock.scheduler.config)
    ddim = pipe(2, seeded(), 5, "np", precision="fp32").images
    np.testing.assert_allclose(ddim, stock(2, seeded(), num_inference_steps=5, output_type="np").images, atol=2e-3)
    card = hub.files["me/latent"]["README.md"].decode()
    assert "16x16 colour pictures" in card and re.search(r"\| Autoencoder \| a local .* its licence is mit", card)
    assert not any(b"/tmp" in content for name, content in hub.files["me/latent"].items() if name.endswith(".json"))


def test_latents_have_the_spread_of_pixels_and_are_encoded_once(latent_run, photos, tmp_path, monkeypatch):
    pipe = load_pipeline(latent_run)
    x = torch.tensor(np.stack([Image.open(path) for path in photos.glob("*/*")])).permute(0, 3, 1, 2) / 127.5 - 1
    assert float(pipe.encode(x).square().mean().sqrt()) == pytest.approx(0.5, abs=0.02)
    monkeypatch.setattr(autoencoder, "encode", None)
    train(quick_config(photos, tmp_path, resume_from_checkpoint=latent_run / "checkpoint-3"))
    assert_identical(whole_state(tmp_path, 6), whole_state(latent_run, 6))


def test_encoding_goes_on_where_it_stopped(photos, tmp_path, monkeypatch):
    from support import read

    monkeypatch.setattr(latents, "PIXELS_AT_ONCE", 5 * 256)
    monkeypatch.setattr(latents, "SAVING_SECONDS", -1)
    pictures, counts = read(train_data_dir=photos), []

    def encode(x):
        counts.append(len(x))
        if len(counts) == 2:
            raise KeyboardInterrupt
        return x[:, :2, ::2, :2]

    with pytest.raises(KeyboardInterrupt):
        latents.Latents(pictures, encode, "slices", (2, 8, 2), tmp_path)
    cached = latents.Latents(pictures, encode, "slices", (2, 8, 2), tmp_path)
    for views in (1.5, 1.6, 2, 1):
        cached.grow(views)
    assert counts == [5, 5, 5, 2, 5, 5, 2]
    indices = np.array([11, 0, 6])
    expected = torch.where(
        torch.tensor([True, False, True]).view(3, 1, 1, 1), (x := pictures.batch(indices)).flip(3), x
    )
    torch.testing.assert_close(cached.batch(indices, np.array([1, 0, 1])), encode(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("view", range(2, 8))
def test_a_cropped_view_shows_only_what_is_in_the_picture(view):
    ramp = torch.linspace(-1, 1, 64)
    x = torch.stack(torch.meshgrid(ramp, ramp, indexing="xy")).expand(50, -1, -1, -1)
    cropped = augmentation.augment(x, augmentation.view_parameters(view, 50))
    across, down = cropped[:, 0].diff(dim=2) * (-1) ** view, cropped[:, 1].diff(dim=1)
    for slopes in (across[:, :, 1:-1], down[:, 1:-1]):  # a reflected edge would turn them round
        assert 0.74 < slopes.min() * 63 / 2 < slopes.max() * 63 / 2 < 0.96


@pytest.mark.parametrize("flips", [False, True])
def test_views_are_added_as_a_run_goes_and_the_network_is_told_of_them(
    flips, photos, small_autoencoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(latents, "PIXELS_AT_ONCE", 3 * 256)
    told, loss = [], DenoisingTask.loss

    def watched(self, network, batch):
        told.append(batch.rows.conditioning.augmentation)
        readers = self.data.latents.views()[: 1 + flips]
        plain = torch.cat([read(self.data.indices) for read in readers]).flatten(1)
        for x, expected in ((batch.rows.x0, ~told[-1].any(1)), (batch.shared.x0, True)):
            assert ((x.flatten(1)[:, None] == plain).all(2).any(1) == expected).all()
        return loss(self, network, batch)

    monkeypatch.setattr(DenoisingTask, "loss", watched)
    options = {"autoencoder": small_autoencoder, "random_flip": flips, "max_train_steps": 8, "checkpointing_steps": 4}
    train(quick_config(photos, tmp_path / "whole", cache_dir=tmp_path / "one", **options))
    assert not told[0].any() and torch.cat(told)[:, 2].any() and torch.cat(told)[:, 0].any() != flips
    resume = {"resume_from_checkpoint": tmp_path / "whole/checkpoint-4", "cache_dir": tmp_path / "other"}
    train(quick_config(photos, tmp_path / "resumed", **resume, **options))
    assert_identical(whole_state(tmp_path / "resumed", 8), whole_state(tmp_path / "whole", 8))


def test_every_job_works_on_pictures(latent_run, photos, small_dino, tmp_path, capsys):
    pipe, original = load_pipeline(latent_run), Image.open(photos / "cat/000.png")
    mask = np.tri(16, k=-9).astype(bool)
    repainted = np.asarray(pipe(1, seeded(), 3, image=original, mask_image=mask).images[0])
    assert np.array_equal((repainted != np.asarray(original)).any(2), mask)
    assert pipe.interpolate(original, original, num_frames=2, num_inference_steps=2).size == (4 * 66 + 2, 68)
    cli("tune", latent_run, "--output_dir", tmp_path / "tuned", "--step_counts=4", "--num_images=8")
    cli("sample", tmp_path / "tuned", "--num_images=1", "--num_inference_steps=4", "--output_dir", tmp_path / "out")
    assert Image.open(tmp_path / "out/000000.png").size == (16, 16)
    scores = cli("evaluate", latent_run, photos, "--dinov2_model", small_dino, "--num_inference_steps=2")
    assert list(scores) == ["fd_dinov2", "copies"]
    assert "no bpd" in refusal(capsys, "evaluate", latent_run, photos, "--metrics=bpd")


def test_half_precision_weights_and_a_progress_bar_of_the_users_own(latent_run, in_fp32):
    pipe = load_pipeline(latent_run)
    pipe.set_progress_bar_config(desc="Mine")
    expected = pipe(1, seeded(), 2, "np").images
    assert np.abs(pipe.to(torch.bfloat16)(1, seeded(), 2, "np").images - expected).mean() < 0.02


def test_fine_tuning_keeps_the_autoencoder_and_may_add_classes(latent_run, photos, tmp_path, monkeypatch):
    options = {"model": None, "pretrained_model_name_or_path": latent_run, "class_conditional": True}
    train(quick_config(photos, tmp_path, random_flip=True, **options))
    base, tuned = load_pipeline(latent_run), load_pipeline(tmp_path)
    assert tuned.vqvae.config.scaling_factor == base.vqvae.config.scaling_factor and tuned.class_names == ["cat", "dog"]
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.S)[1], {})
    assert Image.open("sample.png").size == (16, 16)
    train(quick_config(photos, tmp_path, max_train_steps=1, overwrite_output_dir=True))
    assert not (tmp_path / "vqvae").exists()


@pytest.mark.warns("latent=True gets there")
def test_a_cpu_run_on_large_pixels_is_pointed_to_latents(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Trainer, "train", lambda self: None)
    for side, options, is_told in ((64, {}, False), (128, {"latent": False}, False), (128, {}, True)):
        train(quick_config(write_pictures(tmp_path / f"{side}", 2, (side, side)), tmp_path / "run", **options))
        assert ("gets there in minutes" in caplog.text) == is_told


def test_what_cannot_work_is_named(latent_run, finished_run, photos, small_autoencoder, tmp_path):
    latent = {"autoencoder": small_autoencoder}
    for options, cause in [
        (latent | {"resolution": 20}, "multiple of 8"),
        (latent | {"channels": 1}, "the model has 3"),
        (latent | {"center_crop": False}, "center_crop"),
        ({"autoencoder": finished_run / "unet"}, "not an AutoencoderKL"),
        ({"latent": True, "model": None, "pretrained_model_name_or_path": finished_run}, "trained on pixels"),
        ({"latent": False, "resume_from_checkpoint": latent_run / "checkpoint-3"}, "trained on latents"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(quick_config(photos, tmp_path / "run", **options))


def test_checkpoints_share_one_autoencoder_and_each_outlives_the_others(photos, small_autoencoder, tmp_path):
    options = {"autoencoder": small_autoencoder, "checkpointing_steps": 1, "checkpoints_total_limit": 2}
    train(quick_config(photos, tmp_path, max_train_steps=3, **options))
    top, *rest = (
        folder / "vqvae/diffusion_pytorch_model.safetensors" for folder in (tmp_path, *tmp_path.glob("check*"))
    )
    assert len(rest) == 2 and rest[0].samefile(rest[1]) and not top.samefile(rest[0])
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert load_pipeline(tmp_path / "checkpoint-3")(num_inference_steps=1).images
