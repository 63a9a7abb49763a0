"""Data with any number of bands, each in its own range."""

import re

import datasets
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import assert_identical, cli, quick_config, read, refusal, seeded, whole_state

from ddpm_hf import DistillConfig, InputError, TrainConfig, distill, load_pipeline, train
from ddpm_hf.images import Encoding

SCALES = np.float32([300, 2, 0.01, 0.001, 1, 50])


def field(count, bands, size=(16, 12)):
    """(N, H, W, bands)."""
    return (np.random.default_rng(0).random((count, *size, bands), np.float32) - 0.25) * SCALES[:bands]


def values_of(**options):
    pictures = read(**options)
    return Encoding(pictures.ranges).to_values(pictures.pixels(np.arange(len(pictures))).numpy() / 65535)


def each(save):
    return lambda folder, x: [save(folder / f"{number}", picture) for number, picture in enumerate(x)]


def first(x):
    return np.moveaxis(x, -1, -3)


# How to save them, and whether the file says which axis has the bands.
WRITERS = {
    "stack": (lambda folder, x: np.save(folder / "all", x), True),
    "stack, bands first": (lambda folder, x: np.savez(folder / "all", x=first(x)), True),
    "arrays, bands first": (each(lambda path, x: np.save(path, first(x))), False),
    "arrays, bands last": (each(np.save), None),
    "interleaved": (
        each(lambda path, x: tifffile.imwrite(f"{path}.tif", x, planarconfig="contig", photometric=1)),
        True,
    ),
    "planar": (
        each(lambda path, x: tifffile.imwrite(f"{path}.tif", first(x), planarconfig="separate", photometric=1)),
        True,
    ),
    "pages": (each(lambda path, x: tifffile.imwrite(f"{path}.tif", first(x), photometric=1, metadata=None)), False),
    "imagej": (
        lambda folder, x: tifffile.imwrite(folder / "a.tif", first(x), imagej=True, metadata={"axes": "TCYX"}),
        True,
    ),
    "ome": (
        lambda folder, x: tifffile.imwrite(
            folder / "a.ome.tif", np.moveaxis(x, 3, 0), photometric=1, metadata={"axes": "CZYX"}
        ),
        True,
    ),
    "table": (lambda folder, x: datasets.Dataset.from_dict({"x": x}).to_parquet(folder / "a.parquet"), True),
}


@pytest.mark.parametrize("bands", [2, 3, 4, 6])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_holder_gives_the_values_back_band_by_band(writer, bands, tmp_path):
    (write, is_plain), x = WRITERS[writer], field(5, bands)
    write(tmp_path, x)
    is_plain = bands in (3, 4) if is_plain is None else is_plain
    if not is_plain and writer != "arrays, bands last":
        with pytest.raises(InputError, match=f"channels={bands}.*channels=1"):
            read(train_data_dir=tmp_path)
        assert len(read(train_data_dir=tmp_path, channels=1)) == 5 * bands
    elif not is_plain:
        with pytest.raises(InputError, match=f"channels={bands}|channels=1"):
            read(train_data_dir=tmp_path)
    found = values_of(train_data_dir=tmp_path, channels=None if is_plain else bands)
    assert np.abs((found - x) / SCALES[:bands]).max() < 1e-5


def test_a_fourth_band_is_alpha_only_where_the_file_says_so_or_colour_is_asked_for(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    writers = {
        "png": lambda path: Image.fromarray(x).save(path, "PNG"),
        "alpha.tif": lambda path: tifffile.imwrite(path, x, photometric="rgb", extrasamples=["unassalpha"]),
        "infrared.tif": lambda path: tifffile.imwrite(path, x * np.uint16(9), photometric="rgb", extrasamples=[0]),
        "npy": lambda path: np.save(path, x),
    }
    for name, write in writers.items():
        (folder := tmp_path / name).mkdir()
        write(folder / f"a.{name}")
        for channels in (None, 4):
            assert read(train_data_dir=folder, channels=channels).has_bands == (name in ("infrared.tif", "npy"))
    over_white = [read(train_data_dir=tmp_path / name, channels=3).rows for name in ("png", "npy")]
    assert np.array_equal(*over_white)


def test_bands_that_do_not_fit_are_named(pictures, tmp_path):
    np.save(tmp_path / "a.npy", field(3, 5))
    with pytest.raises(InputError, match="needs 3 channels.* 5 bands"):
        read(train_data_dir=tmp_path, channels=3)
    with pytest.raises(InputError, match="needs 5 channels.* grey or colour"):
        read(train_data_dir=pictures, channels=5)
    np.save(tmp_path / "b.npy", field(3, 6))
    with pytest.raises(InputError, match="it has 6 channels, but 5 bands"):
        read(train_data_dir=tmp_path)


@pytest.mark.slow
def test_a_model_learns_the_mean_spread_and_correlation_of_a_field(tmp_path):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, 600, 8, 8))
    x = np.stack([300 + 20 * a, -0.002 + 0.001 * (0.8 * a + 0.6 * b)], -1).astype(np.float32)
    config = TrainConfig(
        output_dir=tmp_path, model="latent", max_train_steps=300, autoguidance=False, allow_copies=True
    )
    drawn = train(config, dataset=x).pipeline(64, seeded(), 20, "data").images.reshape(-1, 2)
    assert drawn.dtype == np.float32 and np.abs((drawn.mean(0) - [300, -0.002]) / [20, 0.001]).max() < 0.15
    assert drawn.std(0) == pytest.approx([20, 0.001], rel=0.15)
    assert np.corrcoef(drawn.T)[0, 1] == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("bands", [4, 5])
def test_every_job_works_or_refuses_by_name(bands, small_dino, tmp_path, capsys, monkeypatch):
    data, run = tmp_path / "data", tmp_path / "run"
    for name, part in zip("ab", np.split(field(12, bands, (8, 8)), 2)):
        (data / name).mkdir(parents=True)
        WRITERS["arrays, bands first"][0](data / name, part)
    train(quick_config(data, run, channels=bands, class_conditional=True, checkpointing_steps=3))
    train(quick_config(data, tmp_path / "resumed", resume_from_checkpoint=run / "checkpoint-3"))
    assert_identical(whole_state(tmp_path / "resumed", 6), whole_state(run, 6))
    assert Image.open(run / "samples.png").mode == "L" and load_pipeline(run).info.history.copies.checked

    distill(run, DistillConfig(output_dir=tmp_path / "student", max_train_steps=1, train_batch_size=2))
    cli("sample", tmp_path / "student", "--num_images=3", f"--output_dir={tmp_path}/out")
    written = tifffile.imread(tmp_path / "out/000000.tif")
    assert written.shape == (8, 8, bands) and (np.abs(written).max((0, 1)) <= SCALES[:bands]).all()
    assert values_of(train_data_dir=tmp_path / "out").shape == (3, 8, 8, bands)
    kept = load_pipeline(run)(image=tmp_path / "out/000000.tif", strength=0, output_type="data").images[0]
    assert np.abs((kept - written) / SCALES[:bands]).max() < 1e-4

    assert list(cli("evaluate", run, data, "--num_images=4", "--num_inference_steps=2")) == ["copies"]
    assert "bands has no bpd" in refusal(capsys, "evaluate", run, data, "--metrics=bpd")
    assert "cannot score bands" in refusal(
        capsys, "evaluate", run, data, "--metrics=recall", f"--dinov2_model={small_dino}"
    )

    monkeypatch.chdir(run)
    snippet = re.search(r"```python\n(.*?)```", (run / "README.md").read_text(), re.S)[1]
    exec(snippet, {})
    assert "ddpm_hf" not in snippet and (np.abs(np.load("sample.npy")).max((0, 1)) <= SCALES[:bands]).all()
