"""Enlarging, colouring and mending pictures at their own size."""

import io
import re
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from support import TINY, assert_identical, cli, quick_config, random_pixels, seeded, whole_state

from ddpm_hf import DDPMPipeline, DistillConfig, InputError, distill, load_pipeline, train
from ddpm_hf.evaluation.statistics import psnr, ssim
from ddpm_hf.models.execution import Network
from ddpm_hf.models.info import update_info
from ddpm_hf.models.pairing import Pairing, with_pairing
from ddpm_hf.pipeline import own_size
from ddpm_hf.training.denoising import DenoisingTask
from ddpm_hf.unet import PRESETS

SIZES = [(1, 1), (5, 3), (33, 50), (70, 9)]


def photograph(size, seed=0):
    """Rectangles of flat colour, whose edges an upscaler can learn to keep sharp."""
    coarse = Image.fromarray(random_pixels((size[0] // 7 + 2, size[1] // 7 + 2), seed=seed))
    return coarse.resize(size[::-1], Image.Resampling.NEAREST)


def paired(pipe, kind, channels):
    pairing = Pairing(kind, channels, True)
    unet = with_pairing(pipe.unet, pairing)
    update_info(unet, pairing=pairing)
    return DDPMPipeline(unet, pipe.scheduler)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(12):
        photograph((50 + number, 80 - 3 * number), number).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def upscaler(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upscaler")
    options = {
        "resolution": 16,
        "max_train_steps": 200,
        "checkpointing_steps": 197,
        "train_batch_size": 16,
        "degraded_share": 0.1,
        "allow_copies": True,
    }
    with patch.dict(PRESETS, tiny=TINY):
        train(quick_config(photos, folder, condition_from="downscale2", **options))
    return folder


@pytest.mark.slow
def test_an_upscaler_beats_bicubic_on_a_new_picture_and_evaluate_says_so(upscaler, tmp_path):
    truth = photograph((66, 90), seed=99)
    truth.save(tmp_path / "new.png")
    small = truth.resize((45, 33), Image.Resampling.BICUBIC)
    ours = load_pipeline(upscaler)(1, seeded(), 1, condition_image=small).images[0]
    results = (ours, small.resize(truth.size, Image.Resampling.BICUBIC))
    decibels = [10 * np.log10(255**2 / np.mean((np.asarray(each, float) - truth) ** 2)) for each in results]
    assert decibels[0] > decibels[1] + 1
    scores = cli("evaluate", upscaler, tmp_path, "--num_inference_steps=1")
    assert [scores["psnr"]["value"], scores["psnr"]["baseline"]] == pytest.approx(decibels, abs=0.3)
    assert scores["ssim"]["value"] > scores["ssim"]["baseline"]


@pytest.mark.slow
def test_an_upscaler_trains_on_crops_at_their_own_scale_and_resumes(upscaler, photos, tmp_path, monkeypatch):
    batches, loss = [], DenoisingTask.loss
    monkeypatch.setattr(DenoisingTask, "loss", lambda *given: batches.append(given[2].rows) or loss(*given))
    train(
        quick_config(
            photos,
            tmp_path,
            max_train_steps=200,
            train_batch_size=16,
            resume_from_checkpoint=upscaler / "checkpoint-197",
        )
    )
    assert_identical(whole_state(tmp_path, 200), whole_state(upscaler, 200))
    pipe = load_pipeline(tmp_path)
    assert not any("attentions" in name for name, _ in pipe.unet.named_parameters())
    x0, image = torch.cat([each.x0 for each in batches]), torch.cat([each.conditioning.image for each in batches])
    is_shown = image.flatten(1).any(1)
    crops = (pipe.pairing.to_pictures(x0, image)[is_shown] + 1) * 127.5
    assert float(x0.std()) == pytest.approx(0.5, rel=0.35) and (crops - crops.round()).abs().max() < 0.01
    assert all(len(crop.round().flatten(1).unique(dim=1).T) <= 25 for crop in crops)  # resizing would blend colours


@pytest.mark.parametrize("kind", ["difference", "whole pictures", "student"])
@pytest.mark.slow
def test_every_upscaler_gives_a_multiple_of_each_inputs_size(kind, upscaler, photos, pipe, tmp_path):
    if kind == "student":
        distill(
            upscaler, DistillConfig(output_dir=tmp_path, condition_image=photos, max_train_steps=1, train_batch_size=1)
        )
    model = (
        paired(pipe, "downscale2", 3)
        if kind == "whole pictures"
        else load_pipeline(tmp_path if kind == "student" else upscaler)
    )
    results = model(num_inference_steps=3, condition_image=[photograph(size) for size in SIZES]).images
    assert [result.size for result in results] == [(2 * width, 2 * height) for height, width in SIZES]


@pytest.mark.slow
def test_tiles_leave_no_seam_and_the_network_never_sees_more_than_one(upscaler, monkeypatch):
    pipe, small, seen = load_pipeline(upscaler), photograph((64, 70), 5), []
    monkeypatch.setattr(pipe, "noise_source", lambda *given: lambda like: torch.zeros(like.shape))
    whole = pipe(1, seeded(), 1, "np", condition_image=small).images[0]
    monkeypatch.setattr(own_size, "TILE", 64)
    call = Network.__call__
    monkeypatch.setattr(Network, "__call__", lambda self, x, *rest: seen.append(x.shape[2:]) or call(self, x, *rest))
    tiled = pipe(1, seeded(), 1, "np", condition_image=small).images[0]
    error = np.abs(tiled - whole)
    assert len(seen) > 0 and max(map(max, seen)) <= 64 and error.mean() < 3 / 255
    assert max(error.mean((1, 2)).max(), error.mean((0, 2)).max()) < 8 / 255


@pytest.mark.parametrize("size", [(8, 8), *SIZES])
def test_a_colouriser_keeps_the_brightness_at_full_size(pipe, size):
    grey = photograph(size).convert("L")
    result = paired(pipe, "grey", 1)(1, seeded(), 2, condition_image=grey).images[0]
    assert np.abs(np.asarray(result.convert("L"), int) - grey).max() <= 1
    assert size == (1, 1) or np.ptp(np.asarray(result), axis=2).mean() > 5


@pytest.mark.parametrize("place", [np.s_[:2, :2], np.s_[40:, -1:], np.s_[10:40, 5:70], np.s_[:, :], np.s_[:0]], ids=str)
def test_inpainting_repaints_the_mask_wherever_it_is_and_nothing_else(pipe, place):
    picture, mask = random_pixels((47, 83)), np.zeros((47, 83), np.uint8)
    mask[place] = 1
    result = pipe(1, seeded(), 3, image=Image.fromarray(picture), mask_image=Image.fromarray(mask * 255)).images[0]
    assert np.array_equal((np.asarray(result) != picture).any(2), mask > 0)
    assert np.array_equal(pipe(1, seeded(), 3, image=picture, mask_image=mask).images[0], result)


def test_a_small_mask_is_mended_at_the_pictures_own_scale(pipe):
    picture, mask = random_pixels((40, 40)), np.zeros((40, 40), bool)
    mask[19:21, 19:21] = True
    whole = pipe(1, seeded(), 3, image=picture, mask_image=mask).images[0]
    window = pipe(1, seeded(), 3, image=picture[16:24, 16:24], mask_image=mask[16:24, 16:24]).images[0]
    assert np.array_equal(np.asarray(whole)[16:24, 16:24], window)


def test_edits_and_translations_cover_the_whole_picture(pipe, tmp_path):
    pictures = [photograph(size) for size in SIZES]
    assert [np.array_equal(*pair) for pair in zip(pipe(image=pictures, strength=0).images, pictures)] == [True] * 4
    assert [x.shape[:2] for x in pipe(1, None, 2, "np", image=pictures).images] == SIZES
    assert pipe(1, None, 2, "np", image=pictures, own_size=False).images.shape == (4, 8, 8, 3)
    paired(pipe, "given", 3).save_pretrained(tmp_path / "model")
    (tmp_path / "in").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"in/{number}.png")
    cli("sample", tmp_path / "model", f"--condition_image={tmp_path}/in", f"--output_dir={tmp_path}/out")
    assert [Image.open(tmp_path / f"out/{number}.png").size[::-1] for number in range(4)] == SIZES
    with pytest.raises(InputError, match="mask_image is 8x8"):
        pipe(image=pictures[2], mask_image=np.ones((8, 8)))


@pytest.mark.parametrize("kind", ["downscale2", "grey"])
@pytest.mark.slow
def test_the_cards_loop_gives_our_picture_at_any_size(kind, upscaler, photos, tmp_path, monkeypatch):
    if kind == "grey":
        train(quick_config(photos, tmp_path, condition_from=kind, resolution=8, learning_rate=0.05))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path if kind == "grey" else upscaler
    photograph((21, 34), 3).save("condition.png")
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    torch.manual_seed(0)
    exec(code.replace('"."', repr(str(folder))), scope := {})
    pipe = load_pipeline(folder)
    if kind == "grey":
        pipe.scheduler = scope["pipe"].scheduler
    ours = pipe(1, seeded(), 20 if kind == "grey" else None, condition_image="condition.png", precision="fp32").images[
        0
    ]
    assert np.abs(np.asarray(ours, int) - scope["image"]).max() <= 1


def test_ssim_and_psnr_follow_their_definitions():
    truth = photograph((40, 52))
    truth.save(file := io.BytesIO(), "JPEG", quality=20)
    a, b = (np.asarray(each) / 255 for each in (Image.open(file), truth))

    def mean(x):
        return ndimage.gaussian_filter(x, (1.5, 1.5, 0), truncate=3.5)[5:-5, 5:-5]

    covariance, variances = mean(a * b) - mean(a) * mean(b), mean(a * a) - mean(a) ** 2 + mean(b * b) - mean(b) ** 2
    expected = (2 * mean(a) * mean(b) + 1e-4) * (2 * covariance + 9e-4)
    expected /= (mean(a) ** 2 + mean(b) ** 2 + 1e-4) * (variances + 9e-4)
    pair = [torch.tensor(2 * x - 1).float().permute(2, 0, 1)[None] for x in (a, b)]
    assert float(ssim(*pair)) == pytest.approx(expected.mean(), abs=1e-4)
    assert float(psnr(*pair)) == pytest.approx(-10 * np.log10(np.mean((a - b) ** 2)), abs=1e-3)
