"""Conditioning on another picture."""

import re
import shutil

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import assert_identical, cli, quick_config, random_pixels, refusal, seeded, whole_state, write_pictures

from ddpm_hf import DistillConfig, InputError, distill, load_pipeline, push, train
from ddpm_hf.models import augmentation
from ddpm_hf.models.pairing import Pairing
from ddpm_hf.training.denoising import DenoisingTask

LATEST = {"resume_from_checkpoint": "latest"}
EXACT = {"output_type": "np", "precision": "fp32"}


@pytest.fixture(scope="module")
def greys(pictures, tmp_path_factory):
    """The pictures' partners: grey, twice as large and in another format."""
    folder = tmp_path_factory.mktemp("greys")
    for path in pictures.glob("*/*.png"):
        (folder / path.parent.name).mkdir(exist_ok=True)
        Image.open(path).convert("L").resize((16, 16)).save(folder / path.parent.name / f"{path.stem}.bmp")
    return folder


@pytest.fixture(scope="module")
def paired_run(pictures, greys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paired") / "run"
    train(quick_config(pictures, folder, condition_dir=greys, checkpointing_steps=3))
    return folder


def test_derived_conditions_are_pillows():
    picture = Image.fromarray(random_pixels((16, 24)) // 2 + 64)
    x = torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    for pairing, expected in [
        (Pairing("grey", 1, True), picture.convert("L")),
        (Pairing("downscale4", 3, True), picture.resize((6, 4), Image.Resampling.BICUBIC)),
    ]:
        got = (pairing.derive(x)[0].permute(1, 2, 0) + 1) * 127.5
        np.testing.assert_allclose(got, np.atleast_3d(expected), atol=1.1)


def test_both_sides_get_the_same_crop_mirror_and_augmentation(tmp_path, monkeypatch):
    data = write_pictures(tmp_path / "data", 4, (8, 14))
    monkeypatch.setattr(augmentation, "FIRST_EPOCH", 0.5)
    batches, loss = [], DenoisingTask.loss
    monkeypatch.setattr(DenoisingTask, "loss", lambda *given: batches.append(given[2].rows) or loss(*given))
    options = {"resolution": 8, "center_crop": False, "random_flip": True, "label_dropout": 0.25}
    train(quick_config(data, tmp_path / "run", condition_dir=shutil.copytree(data, tmp_path / "same"), **options))
    x0 = torch.cat([batch.x0 for batch in batches])
    image = torch.cat([batch.conditioning.image for batch in batches])
    is_shown = image.flatten(1).any(1)
    assert torch.equal(image[is_shown], x0[is_shown]) and 0.55 < is_shown.float().mean() < 0.95
    assert len(x0.unique(dim=0)) > 30


def test_the_model_follows_its_condition(tmp_path):
    shades = np.array([30, 220] * 4, np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2)
    examples = [{"target": 255 - shade, "source": shade} for shade in shades]
    train(quick_config(None, tmp_path, condition_column="source", max_train_steps=80), examples)
    conditions = [Image.fromarray(shade) for shade in shades[:2]]
    for scale in (1, 2):
        samples = load_pipeline(tmp_path)(
            1, seeded(), 10, "np", condition_image=conditions, guidance_scale=scale
        ).images
        assert (samples.mean((1, 2, 3)) > 0.5).tolist() == [True, False]


def test_a_column_is_the_same_data_as_a_folder_and_resumes(paired_run, pictures, greys, tmp_path):
    columns = {name: [*map(Image.open, sorted(folder.glob("*/*")))] for name, folder in (("a", pictures), ("b", greys))}
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "pairs.parquet")
    table = {"dataset_name": tmp_path / "pairs.parquet"}
    train(quick_config(None, tmp_path / "run", condition_column="b", max_train_steps=2, **table))
    train(quick_config(None, tmp_path / "run", **table, **LATEST))
    assert_identical(whole_state(tmp_path / "run", 6), whole_state(paired_run, 6))


def test_an_unconditional_model_gains_a_condition_unchanged(pipe, pictures, tmp_path):
    pipe.save_pretrained(tmp_path / "base")
    options = {"model": None, "pretrained_model_name_or_path": tmp_path / "base", "learning_rate": 0.0}
    train(quick_config(pictures, tmp_path / "run", condition_from="downscale2", class_conditional=True, **options))
    got = load_pipeline(tmp_path / "run")(1, seeded(), 3, condition_image=random_pixels((4, 4)), **EXACT).images
    np.testing.assert_allclose(got, pipe(1, seeded(), 3, **EXACT).images, atol=1e-4)


def test_sample_keeps_the_names_and_spares_the_conditions(paired_run, greys, tmp_path, capsys):
    words = ["sample", paired_run, "--num_inference_steps=1", "--condition_image"]
    assert cli(*words, greys, "--output_dir", tmp_path / "all")["count"] == 20
    assert Image.open(tmp_path / "all/dog/009.png").mode == "RGB"
    mine = shutil.copy(tmp_path / "all/dog/009.png", tmp_path / "mine.png")
    assert "is an input" in refusal(capsys, *words, mine, "--output_dir", tmp_path, "--overwrite_output_dir")
    cli(*words, mine, "--num_images=2", "--output_dir", tmp_path / "two")
    assert {path.name for path in (tmp_path / "two").glob("*.png")} == {"mine.png", "mine-2.png"}


def test_the_cards_loop_is_our_function_and_no_picture_is_published(paired_run, pictures, hub, tmp_path, monkeypatch):
    files = hub.files[push(paired_run, "me/paired")]
    assert not [name for name in files if name.endswith(".png")]
    monkeypatch.chdir(tmp_path)
    shutil.copy(pictures / "cat/000.png", "condition.png")
    torch.manual_seed(0)
    exec(re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.S)[1], scope := {})
    pipe = load_pipeline(paired_run)
    pipe.scheduler = scope["pipe"].scheduler
    ours = pipe(1, seeded(), 20, condition_image="condition.png", precision="fp32").images[0]
    assert np.abs(np.asarray(ours).astype(int) - scope["image"]).max() <= 1


def test_previews_and_scores_use_held_out_pairs(small_dino, tmp_path):
    data = write_pictures(tmp_path / "data", 200)
    train(quick_config(data, tmp_path / "run", condition_from="grey", max_train_steps=1))
    preview = np.asarray(Image.open(next((tmp_path / "run/previews").iterdir())))[2:66:8]
    first = Image.open(data / "000.png")
    assert np.abs(preview[:, 2:66:8, 0].astype(int) - first.convert("L")).max() <= 1
    assert np.array_equal(preview[:, 134:198:8], first)
    scores = cli("evaluate", tmp_path / "run", data, "--num_inference_steps=1")
    asked = cli("evaluate", tmp_path / "run", data, "--metrics=fd_dinov2", "--dinov2_model", small_dino)
    assert asked["fd_dinov2"]["baseline"] > 0
    truths = [Image.open(data / f"{number:03d}.png") for number in (0, 66, 132, 199)]
    errors = [np.mean((np.asarray(x, float) - ImageOps.grayscale(x).convert("RGB")) ** 2) for x in truths]
    assert scores["psnr"]["baseline"] == pytest.approx(np.mean(10 * np.log10(255**2 / np.array(errors))), abs=0.02)
    assert scores["psnr"]["held_out"] and list(scores) == ["psnr", "ssim"]


def test_tuning_and_distillation_take_conditions(paired_run, greys, tmp_path):
    cli(
        "tune",
        paired_run,
        "--condition_image",
        greys,
        "--step_counts=4",
        "--num_images=8",
        "--output_dir",
        tmp_path / "t",
    )
    options = {"output_dir": tmp_path / "student", "max_train_steps": 1, "train_batch_size": 1}
    with pytest.raises(InputError, match="folder of conditions"):
        distill(paired_run, DistillConfig(**options))
    distill(paired_run, DistillConfig(condition_image=greys, **options))
    student = load_pipeline(tmp_path / "student")
    a, b = (student(1, seeded(), condition_image=path, **EXACT).images for path in sorted(greys.glob("cat/*"))[:2])
    assert not np.array_equal(a, b) and not (tmp_path / "student/samples.png").exists()


def test_what_cannot_work_is_named(paired_run, finished_run, pictures, greys, small_autoencoder, tmp_path):
    fewer = shutil.copytree(greys, tmp_path / "fewer")
    (fewer / "dog/003.bmp").unlink()
    other = shutil.copytree(greys, tmp_path / "other")
    shutil.copy(other / "dog/003.bmp", other / "dog/004.bmp")
    resumed = {"resume_from_checkpoint": paired_run / "checkpoint-3"}
    for options, cause in [
        ({"condition_dir": fewer}, "no partner .* dog/003.png"),
        ({"condition_column": "b"}, "needs a table"),
        ({"condition_from": "grey", "channels": 1}, "needs colour"),
        ({"condition_from": "grey", "autoencoder": small_autoencoder}, "do not work on latents"),
        (resumed, "needs condition_dir"),
        (resumed | {"condition_dir": other}, "other data"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(quick_config(pictures, tmp_path / "run", **options))
    for model, arguments in ((paired_run, {}), (finished_run, {"condition_image": greys / "cat/000.bmp"})):
        with pytest.raises(InputError, match="condition_image"):
            load_pipeline(model)(num_inference_steps=1, **arguments)
