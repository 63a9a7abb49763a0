"""Pairs as they really come."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli, quick_config, random_pixels, refusal, seeded

from ddpm_hf import DataConfig, InputError, load_pipeline, train
from ddpm_hf.data.cache import choose_size
from ddpm_hf.data.sources import open_source
from ddpm_hf.data.stream import PictureStream
from ddpm_hf.data.training_set import load_training_set, with_conditions
from ddpm_hf.images import to_pixels
from ddpm_hf.models.pairing import resized


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(path)


def drawn(folder, count=6, **options):
    """The data, and a training batch's targets and conditions."""
    config = DataConfig(train_data_dir=folder, **options)
    source = open_source(config)
    data = with_conditions(load_training_set(source, config, choose_size(source, config), None, False), config)
    x0, given = PictureStream(data, 0, True, torch.device("cpu"), 0).batch(0, count)
    return data, x0, given.image


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_small_and_large_pictures_make_an_enlarging_task_with_aligned_crops(factor, tmp_path):
    for number in range(6):
        small = random_pixels((30 + number, 45), seed=number)
        large = np.pad(small.repeat(factor, 0).repeat(factor, 1), ((0, number % 2), (0, 1), (0, 0)))
        save(small, tmp_path / f"lr/{number:04}x{factor}.png")
        save(large, tmp_path / f"hr/{number:04}.png")
    _, x0, conditions = drawn(tmp_path / "hr", 24, condition_dir=tmp_path / "lr")
    assert torch.equal(x0[:, :, ::factor, ::factor], conditions) and len(x0.unique(dim=0)) == 24
    train(quick_config(tmp_path / "hr", tmp_path / "run", condition_dir=tmp_path / "lr", max_train_steps=1))
    result = load_pipeline(tmp_path / "run")(condition_image=tmp_path / f"lr/0000x{factor}.png").images[0]
    assert result.size == (45 * factor, 30 * factor)
    assert cli("evaluate", tmp_path / "run", tmp_path / "hr", "--condition_dir", tmp_path / "lr")["psnr"]["count"] == 6


def test_names_that_differ_by_their_ending_pair_up_and_several_endings_are_a_question(tmp_path):
    for number in (1, 10, 11):
        save(random_pixels(seed=number), tmp_path / f"photo/aachen/{number}_leftImg8bit.png")
        save(255 - random_pixels(seed=number), tmp_path / f"fine/aachen/{number}_gtFine_labelIds.png")
    _, x0, conditions = drawn(tmp_path / "photo", condition_dir=tmp_path / "fine")
    torch.testing.assert_close(x0, -conditions)
    for number in (1, 10, 11):
        save(random_pixels(), tmp_path / f"fine/aachen/{number}_gtFine_color.png")
    with pytest.raises(InputError, match=r"several partners.*/\*gtFine_color\.\*"):
        drawn(tmp_path / "photo", condition_dir=tmp_path / "fine")
    assert torch.equal(drawn(tmp_path / "photo", condition_dir=tmp_path / "fine/*_labelIds.*")[2], conditions)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_side_by_side_picture_holds_its_condition(side, tmp_path, capsys):
    for number in range(6):
        target = random_pixels(seed=number)
        halves = [target[..., [1, 1, 1]], target]
        save(np.hstack(halves if side == "left" else halves[::-1]), tmp_path / f"data/{number}.png")
    _, x0, conditions = drawn(tmp_path / "data", condition_from=side)
    assert x0.shape == (6, 3, 8, 8) and torch.equal(x0[:, 1:2], conditions)
    train(quick_config(tmp_path / "data", tmp_path / "run", condition_from=side, max_train_steps=1))
    assert cli("evaluate", tmp_path / "run", tmp_path / "data", "--num_inference_steps=1")["psnr"]["count"] == 6
    assert "its own condition" in refusal(capsys, "inspect", tmp_path / "data", "--condition_dir", tmp_path / "data")


@pytest.mark.parametrize("column", ["conditioning_image", "edges_file_name"])
def test_a_metadata_column_names_the_conditions(column, tmp_path):
    rows = [{"file_name": f"images/{n}.png", column: f"edges/{5 - n}.png", "text": f"a {n}"} for n in range(6)]
    (tmp_path / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for number, row in enumerate(rows):
        save(random_pixels(seed=number), tmp_path / row["file_name"])
        save(255 - random_pixels(seed=number), tmp_path / row[column])
    data, x0, conditions = drawn(tmp_path, condition_column=column)
    torch.testing.assert_close(x0, -conditions)
    assert (
        len(data.pictures) == 6
        and not data.source.class_names
        and (column != "conditioning_image" or cli("inspect", tmp_path)["count"] == 6)
    )


def test_sides_of_different_shapes_are_refused_and_a_damaged_pair_is_dropped_whole(tmp_path):
    for number in range(6):
        save(random_pixels((16, 32), seed=number), tmp_path / f"photo/{number}.png")
        save(255 - random_pixels((16, 32), seed=number), tmp_path / f"other/{number}.png")
    save(random_pixels((16, 16)), tmp_path / "other/4.png")
    with pytest.raises(InputError, match="4.png: its shape is 16:16, but its partner's is 16:32"):
        drawn(tmp_path / "photo", condition_dir=tmp_path / "other")
    (tmp_path / "photo/0.png").write_text("damaged")
    (tmp_path / "other/0.png").write_text("damaged")
    (tmp_path / "other/2.png").write_text("damaged")
    data, x0, conditions = drawn(tmp_path / "photo", condition_dir=tmp_path / "other", skip_damaged=True)
    torch.testing.assert_close(x0, -conditions)
    assert len(data.pictures) == 3 and "3 pairs are skipped" in data.source.notes[-1]
    assert "photo/0.png" in data.source.notes[-1] and "other/0.png" in data.source.notes[-1]


def test_class_ids_are_kept_told_apart_and_drawn(tmp_path):
    for number in range(6):
        ids = np.zeros((32, 32), np.uint8)
        ids[:, : 9 + 2 * number], ids[21:] = 7, 8
        save(random_pixels((32, 32), seed=number), tmp_path / f"photo/{number}.png")
        save(ids, tmp_path / f"ids/{number}.png")
    options = {"condition_dir": tmp_path / "ids", "resolution": 12}
    data, _, conditions = drawn(tmp_path / "photo", **options)
    colours = to_pixels(conditions).flatten(0, 2).unique(dim=0)
    assert len(colours) == 3 and torch.pdist(colours.float()).min() > 60
    flags = [f"--{name}={value}" for name, value in options.items()]
    sheet = np.asarray(Image.open(cli("inspect", tmp_path / "photo", *flags, f"--output_dir={tmp_path}/c")["grid"]))
    assert np.array_equal(sheet[2:62:5, 2:62:5], to_pixels(data.conditions.batch(np.arange(1)))[0])

    train(quick_config(tmp_path / "photo", tmp_path / "run", max_train_steps=1, **options))
    pipe = load_pipeline(tmp_path / "run")
    torch.testing.assert_close(
        pipe.read_conditions(tmp_path / "ids/0.png").float() * 2 - 1, data.conditions.batch(np.arange(1))
    )
    assert pipe(1, seeded(), 1, condition_image=tmp_path / "ids/0.png").images[0].size == (32, 32)


def test_a_share_of_an_upscalers_conditions_is_degraded(tmp_path):
    for number in range(4):
        save(Image.fromarray(random_pixels((6, 6), seed=number)).resize((96, 96)), tmp_path / f"{number}.png")
    data = drawn(tmp_path, condition_from="downscale4")[0]
    x0, given = PictureStream(data, 0, False, torch.device("cpu"), 0.25).batch(0, 400)
    errors = (given.image - resized(x0, (8, 8))).abs().mean((1, 2, 3))
    assert 0.18 < (errors > 1e-5).float().mean() < 0.32 and errors.max() < 0.3


def test_small_conditions_that_are_no_copies_are_a_translation_and_the_papers_recipe_enlarges_whole_pictures(tmp_path):
    for number in range(4):
        save(random_pixels((16, 16), seed=number), tmp_path / f"photo/{number}.png")
        save(Image.open(tmp_path / f"photo/{number}.png").reduce(2).convert("L"), tmp_path / f"grey/{number}.png")
        save(Image.open(tmp_path / f"photo/{number}.png").reduce(2), tmp_path / f"small/{number}.png")
        save(random_pixels((8, 8), seed=number + 9), tmp_path / f"other/{number}.png")
    for name, channels in (("grey", 1), ("other", 3)):
        assert drawn(tmp_path / "photo", condition_dir=tmp_path / name)[2].shape == (6, channels, 16, 16)
    options = {"condition_dir": tmp_path / "small", "recipe": "paper", "max_train_steps": 1}
    pairing = train(quick_config(tmp_path / "photo", tmp_path / "run", **options)).pipeline.pairing
    assert (pairing.factor, pairing.gain) == (2, None)
