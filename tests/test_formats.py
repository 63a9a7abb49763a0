"""What a header declares holds, and deep data has one range."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from support import cli, encoded, pixels_of, quick_config, random_pixels, read, refusal, seeded

from ddpm_hf import EvaluationConfig, evaluate, load_pipeline, train

RAMP = np.linspace(0, 1, 8 * 12).reshape(8, 12)
COLOURS = np.dstack([RAMP, RAMP[::-1], 1 - RAMP])
PIXELS = random_pixels((8, 12))


def assert_shows(folder, unit, **options):
    np.testing.assert_allclose(pixels_of(dataset_name=folder, **options)[0], np.atleast_3d(unit) * 255, atol=1.3)


def as_integers(unit, top, dtype=np.uint16):
    return (unit * top).round().astype(dtype)


def linear_grey_profile():
    """The least that makes an ICC profile: a white point, and a curve of gamma 1."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    tags = struct.pack(">I4sII4sII", 2, b"wtpt", 156, 20, b"kTRC", 176, 12)
    header = struct.pack(">I4sI4s4s4s12s4s28s", 188, b"", 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"", b"acsp", b"")
    return (header + white).ljust(128, b"\0") + tags + b"XYZ \0\0\0\0" + white + b"curv" + bytes(8)


TIFFS = {
    "12 bits declared": (as_integers(RAMP, 4095), {"bitspersample": 12}, RAMP),
    "white is zero": (as_integers(RAMP, 65535), {"photometric": "miniswhite"}, 1 - RAMP),
    "white is zero, 8 bits": (as_integers(RAMP, 255, np.uint8), {"photometric": "miniswhite"}, 1 - RAMP),
    "10 bits in 16, LZW": (as_integers(RAMP, 1023), {"compression": "lzw"}, RAMP),
    "big-endian": (as_integers(RAMP, 65535), {"byteorder": ">"}, RAMP),
    "int32 holding 8 bits": (as_integers(RAMP, 255, np.int32), {}, RAMP),
    "signed": (as_integers(RAMP, 1400, np.int16) - 1000, {}, RAMP),
    "float colour": (COLOURS.astype(np.float32), {"photometric": "rgb"}, COLOURS),
    "float about zero": (RAMP * 2 - 1, {}, RAMP),
    "planar, 12 in 16": (
        np.moveaxis(as_integers(COLOURS, 4095), 2, 0),
        {"photometric": "rgb", "planarconfig": "separate"},
        COLOURS,
    ),
    "turned": (np.rot90(as_integers(RAMP, 65535)), {"extratags": [(274, "H", 1, 6)]}, RAMP),
    "deep alpha": (
        as_integers(np.dstack([COLOURS, RAMP]), 65535),
        {"photometric": "rgb", "extrasamples": ["unassalpha"]},
        COLOURS * RAMP[..., None] + 1 - RAMP[..., None],
    ),
}


@pytest.mark.parametrize("name", TIFFS)
def test_tiffs(name, tmp_path):
    values, options, expected = TIFFS[name]
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert_shows(tmp_path, expected)
    deep = pixels_of(dataset_name=tmp_path, preserve_input_precision=True)[0] / 65535
    np.testing.assert_allclose(deep, np.atleast_3d(expected), atol=2.1e-3 if "8 bits" in name else 5e-4)


def test_a_deep_colour_png_keeps_its_low_bits(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(as_integers(COLOURS, 4095)))
    assert_shows(tmp_path, COLOURS)


def test_transparency_holds_in_16_bits(tmp_path):
    Image.fromarray(as_integers(RAMP, 65535)).save(tmp_path / "a.png", transparency=0)
    assert_shows(tmp_path, np.where(RAMP == 0, 1, RAMP))


@pytest.mark.parametrize("top", [255, 65535])
def test_a_grey_profile_holds(top, tmp_path):
    levels = as_integers(RAMP, 255, np.uint8)
    stored = levels if top == 255 else levels.astype(np.uint16) * 257
    Image.fromarray(stored).save(tmp_path / "a.png", icc_profile=linear_grey_profile())
    linear = levels / 255
    assert_shows(tmp_path, np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear))


def test_the_range_is_the_datasets_and_a_flag_sets_it(tmp_path):
    for name, top in (("bright", 4095), ("dark", 1000)):
        Image.fromarray(as_integers(RAMP, top)).save(tmp_path / f"{name}.png")
    assert pixels_of(dataset_name=tmp_path).max((1, 2, 3)).tolist() == [255, 62]
    assert pixels_of(dataset_name=tmp_path, value_range="0,2000").max((1, 2, 3)).tolist() == [255, 128]
    assert cli("inspect", tmp_path)["value_ranges"] == {"integer": [0, 4095]}


def test_only_a_dataset_of_zeros_and_ones_is_a_mask(tmp_path):
    Image.fromarray((RAMP > 0.5).astype(np.uint8)).save(tmp_path / "a.png")
    assert_shows(tmp_path, RAMP > 0.5)
    Image.fromarray(as_integers(RAMP, 20, np.uint8)).save(tmp_path / "b.png")
    assert pixels_of(dataset_name=tmp_path).max((1, 2, 3)).tolist() == [1, 20]


def test_a_mask_of_zeros_and_ones_repaints_its_ones(pipe, tmp_path):
    mask, picture = np.tri(8, dtype=np.uint8), Image.fromarray(random_pixels())
    Image.fromarray(mask).save(tmp_path / "mask.png")
    for given in (tmp_path / "mask.png", Image.fromarray(mask), mask):
        result = pipe(1, seeded(), 2, image=picture, mask_image=given).images[0]
        assert np.array_equal((np.asarray(result) != picture).any(2), mask)


@pytest.mark.parametrize(
    ("values", "suffix"), [(as_integers(RAMP, 4095), "png"), (COLOURS.astype(np.float32) * 900 - 300, "tif")]
)
def test_a_deep_model_reads_and_writes_in_its_datas_range(values, suffix, tmp_path):
    (tmp_path / "data").mkdir()
    tifffile.imwrite(tmp_path / "data/a.tif", values, photometric="rgb" if values.ndim == 3 else None)
    tifffile.imwrite(tmp_path / "dark.tif", dark := values // 8, photometric="rgb" if values.ndim == 3 else None)
    train(quick_config(tmp_path / "data", tmp_path / "run", max_train_steps=1, preserve_input_precision=True))
    cli("sample", tmp_path / "run", "--image", tmp_path / "dark.tif", "--strength=0", "--output_dir", tmp_path / "out")
    written = imagecodecs.imread(tmp_path / f"out/000000.{suffix}")
    np.testing.assert_allclose(written, dark, atol=0.02)
    assert (
        written.dtype == values.dtype
        and f"{values.min():g}..{values.max():g}" in (tmp_path / "run/README.md").read_text()
    )
    (tmp_path / "data/a.tif").write_bytes((tmp_path / "dark.tif").read_bytes())
    config = EvaluationConfig(train_data_dir=tmp_path / "data", metrics="bpd")
    expected = load_pipeline(tmp_path / "run").bits_per_dim(tmp_path / "dark.tif").bpd
    assert evaluate(tmp_path / "run", config)["bpd"]["value"] == pytest.approx(expected, rel=1e-3)


def test_each_page_of_a_stack_is_a_picture_and_a_thumbnail_is_none(pipe, tmp_path):
    with tifffile.TiffWriter(tmp_path / "stack.tif") as stack:
        for level in range(5):
            stack.write(np.full((8, 8), 10 * level, np.uint8))
        stack.write(np.zeros((4, 4), np.uint8), subfiletype=1)
    for data in (tmp_path, tmp_path / "stack.tif"):
        assert pixels_of(dataset_name=data)[:, 0, 0, 0].tolist() == [0, 10, 20, 30, 40]
    with pytest.raises(ValueError, match="stack of 5 pages"):
        pipe(image=tmp_path / "stack.tif")


def test_nothing_is_learnt_under_transparent_pixels(tmp_path):
    Image.fromarray(np.dstack([PIXELS, as_integers(RAMP > 0.5, 255, np.uint8)])).save(tmp_path / "a.png")
    got = pixels_of(dataset_name=tmp_path, channels=4)[0]
    assert not got[RAMP <= 0.5].any() and np.array_equal(got[RAMP > 0.5][:, :3], PIXELS[RAMP > 0.5])


def test_a_phones_heic_is_upright(tmp_path):
    import pillow_heif

    upright = np.repeat(np.repeat(as_integers(COLOURS, 255, np.uint8), 8, 0), 8, 1)
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = pillow_heif.from_bytes("RGB", upright.shape[:2], np.rot90(upright).tobytes())
    stored.save(tmp_path / "IMG_1.HEIC", quality=95, exif=exif.tobytes())
    assert np.abs(pixels_of(dataset_name=tmp_path)[0] - upright).mean() < 3


def test_whole_pixels_are_read_whatever_stands_beside_them(pipe, tmp_path):
    picture, text = Image.fromarray(PIXELS), PngImagePlugin.PngInfo()
    text.add_text("XML:com.adobe.xmp", "x" * 5_000_000, zip=True)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(3_000_000)
    # Orientation 1, and a resolution stored as text.
    mistyped = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + struct.pack("<HHI4sHHI4sI", 274, 3, 1, b"\1", 282, 2, 3, b"72", 0)
    for number, options in enumerate(
        [{"pnginfo": text}, {"icc_profile": profile}, {"exif": b"Exif\0\0junk"}, {"exif": mistyped}]
    ):
        picture.save(tmp_path / f"{number}.png", **options)
        assert pipe(image=tmp_path / f"{number}.png", strength=0, own_size=False).images[0].size == (8, 8)
    assert np.abs(pixels_of(dataset_name=tmp_path) - PIXELS).max() <= 1


@pytest.mark.parametrize(
    ("size", "chosen"), [((218, 178), (216, 176)), ((30, 30), (28, 28)), ((100, 100), (100, 100)), ((3, 9), (4, 8))]
)
@pytest.mark.warns("gets there in minutes")
def test_a_size_that_we_choose_works(size, chosen, tmp_path, monkeypatch):
    monkeypatch.setattr("ddpm_hf.evaluation.guard.SAMPLING_STEPS", 1)
    Image.fromarray(random_pixels(size)).save(tmp_path / "a.png")
    assert read(train_data_dir=tmp_path).size == chosen
    train(quick_config(tmp_path, tmp_path / "run", max_train_steps=1, train_batch_size=1, eval_batch_size=1))
    config = EvaluationConfig(train_data_dir=tmp_path, metrics="copies", num_images=1, num_inference_steps=1)
    assert evaluate(tmp_path / "run", config)["copies"]["real_count"] == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jpg", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.zip", b"", "empty"),
        ("a.png", b"", "empty"),
        ("a.dcm", bytes(128) + b"DICM", "DICOM"),
        ("a.jpg", b"<!DOCTYPE html>", "web page"),
        ("a.png", encoded(Image.fromarray(PIXELS))[:200], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_true_cause(name, content, cause, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    message = refusal(capsys, "inspect", tmp_path).replace(str(tmp_path), "")
    assert name in message and cause in message


def test_six_bands_among_photographs_are_named(tmp_path, capsys):
    Image.new("RGB", (8, 8)).save(tmp_path / "0.png")
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((8, 8, 6), np.uint8), planarconfig="contig", photometric="minisblack")
    assert "it has 6 bands" in refusal(capsys, "inspect", tmp_path)
