import os
import struct
import zlib
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from support import cli, encoded, random_pixels, read, refusal, write_pictures

from ddpm_hf import DataConfig, InputError
from ddpm_hf.data import cache
from ddpm_hf.data.sources import open_source
from ddpm_hf.data.stream import PictureStream
from ddpm_hf.data.training_set import TrainingSet

PIXELS = random_pixels((12, 16))
GREY = PIXELS[..., 0]
ALPHA = random_pixels((12, 16), 1, seed=1)


def over_white(colour):
    return colour * (ALPHA[..., None] / 255) + 255 - ALPHA[..., None]


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.fromarray(np.rot90(PIXELS)), kind, exif=exif, lossless=True)


def as_saved():
    """File name: its bytes, and what a viewer shows."""
    picture, grey = Image.fromarray(PIXELS), np.dstack([GREY] * 3)
    palette = picture.quantize(8)
    cut_out = np.where((np.asarray(palette) == 0)[..., None], 255, palette.convert("RGB"))
    smooth = Image.new("RGB", (16, 12), (200, 90, 40))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return {
        "SCAN.PNG": (encoded(picture), PIXELS),
        "really_a_png.jpg": (encoded(picture), PIXELS),
        "no_suffix": (encoded(picture), PIXELS),
        ".hidden.png": (encoded(picture), PIXELS),
        "steam_train_1 馬.bmp": (encoded(picture, "BMP"), PIXELS),
        "turned.png": (turned("PNG"), PIXELS),
        "turned.webp": (turned("WEBP"), PIXELS),
        "turned.tif": (turned("TIFF"), PIXELS),
        "profile.png": (encoded(picture, icc_profile=srgb), PIXELS),
        "broken_profile.png": (encoded(picture, icc_profile=b"nonsense"), PIXELS),
        "cmyk.tiff": (encoded(picture.convert("CMYK"), "TIFF"), PIXELS),
        "alpha.png": (encoded(Image.fromarray(np.dstack([PIXELS, ALPHA]))), over_white(PIXELS)),
        "grey_alpha.png": (encoded(Image.fromarray(np.dstack([GREY, ALPHA]))), over_white(grey)),
        "palette.gif": (encoded(palette, "GIF", transparency=0), cut_out),
        "one_bit.png": (encoded(Image.fromarray(GREY > 127)), (grey > 127) * 255),
        "deep.png": (encoded(Image.fromarray(GREY.astype(np.uint16) * 257)), grey),
        "float.tif": (encoded(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"), grey),
        "modern.avif": (encoded(smooth, "AVIF", quality=100), smooth),
        "photo.JPeG": (encoded(smooth, "JPEG", quality=100), smooth),
    }


@pytest.mark.parametrize("container", ["folder", "parquet"])
def test_pictures_read_as_a_viewer_shows_them(container, tmp_path):
    files = dict(sorted(as_saved().items()))
    if container == "folder":
        for name, content in {"notes.txt": b"hello", "._a.jpg": b"\0\5\x16\7", ".DS_Store": b"\0"}.items():
            (tmp_path / name).write_bytes(content)
        for name, (content, _) in files.items():
            (tmp_path / name).write_bytes(content)
        assert len(open_source(DataConfig(train_data_dir=tmp_path)).passed_over) == 3
        pictures = read(train_data_dir=tmp_path)
    else:
        table = datasets.Dataset.from_dict(
            {"anything": [{"bytes": content, "path": None} for content, _ in files.values()]}
        )
        table.cast_column("anything", datasets.Image()).to_parquet(tmp_path / "table [1].parquet")
        pictures = read(dataset_name=tmp_path / "table [1].parquet")
    assert pictures.shape == (3, 12, 16)
    for got, (name, (_, expected)) in zip(pictures.pixels(np.arange(len(pictures))), files.items(), strict=True):
        np.testing.assert_allclose(got.int(), np.asarray(expected, float), atol=2, err_msg=name)


def test_only_plain_splits_are_splits(tmp_path):
    for name in ("train", "test", "car"):
        write_pictures(tmp_path / "classes" / name, 2)
    for name, count in (("Train/a", 3), ("Train/b", 2), ("val/b", 1)):
        write_pictures(tmp_path / "splits" / name, count)
    (tmp_path / "classes/backup.tar").touch()
    for flag in ("--train_data_dir", "--dataset_name"):
        assert cli("inspect", flag, tmp_path / "classes")["classes"] == {"car": 2, "test": 2, "train": 2}
    report = cli("inspect", tmp_path / "splits")
    assert report["classes"] == {"a": 3, "b": 2} and "splits" in report["notes"][0]
    assert open_source(DataConfig(train_data_dir=tmp_path / "splits")).held_out.labels.tolist() == [1]


def test_links_are_followed_once_and_runs_are_left_out(tmp_path):
    folder = write_pictures(tmp_path / "data", 2)
    (folder / "loop").symlink_to(folder)
    (folder / "more").symlink_to(write_pictures(tmp_path / "elsewhere", 3))
    (write_pictures(folder / "run", 5) / "ddpm_hf_run.json").touch()
    with open(os.fsencode(folder) + b"/caf\xe9.png", "wb") as latin_1_name:
        latin_1_name.write((folder / "000.png").read_bytes())
    assert len(read(train_data_dir=folder)) == 6


def test_columns_are_found_by_type(tmp_path):
    images = [Image.fromarray(random_pixels(seed=seed)) for seed in range(4)]
    table = datasets.Dataset.from_dict(
        {"a": images, "b": images[::-1], "kind": ["x", "y", "y", "x"], "size": [1, 1, 2, 2]}
    )
    table.save_to_disk(tmp_path)
    with pytest.raises(InputError, match="a, b, kind, size with image_column"):
        read(dataset_name=tmp_path)
    with pytest.raises(InputError, match="label_column"):
        open_source(DataConfig(dataset_name=tmp_path, image_column="b"), need_labels=True)
    pictures = read(dataset_name=tmp_path, image_column="b", label_column="kind")
    assert pictures.labels.tolist() == [0, 1, 1, 0] and np.array_equal(pictures.pixels(np.arange(1))[0], images[3])


@pytest.mark.parametrize(
    ("size", "channels", "options", "shape"),
    [
        ((28, 28), 1, {}, (1, 28, 28)),
        ((24, 40), 4, {}, (3, 24, 40)),
        ((8, 8), 4, {"channels": 4}, (4, 8, 8)),
        ((300, 400), 3, {}, (3, 64, 64)),
        ((9, 9), 3, {"resolution": "8x16"}, (3, 8, 16)),
    ],
)
def test_default_shape(tmp_path, size, channels, options, shape):
    assert read(train_data_dir=write_pictures(tmp_path, 2, size, channels), **options).shape == shape


def test_shrinking_is_antialiased_and_crops_the_middle(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (64, 64))
    stripes[:, :24] = stripes[:, -24:] = 255
    Image.fromarray(stripes).save(tmp_path / "stripes.png")
    assert read(train_data_dir=tmp_path, resolution=8).batch(np.arange(1)).abs().max() < 0.1


def test_random_crops_reach_both_ends(tmp_path):
    wide = random_pixels((8, 12))
    Image.fromarray(wide).save(tmp_path / "wide.png")
    pictures = read(train_data_dir=tmp_path, resolution=8, center_crop=False)
    left, right = pictures.pixels(np.zeros(2, int), np.array([0, 0.999]))
    assert np.array_equal(left, wide[:, :8]) and np.array_equal(right, wide[:, 4:])


def test_sixteen_bits_are_kept_on_request(tmp_path):
    values = np.arange(30000, 30064, dtype=np.uint16).reshape(8, 8)
    Image.fromarray(values).save(tmp_path / "deep.png")
    x = read(train_data_dir=tmp_path, preserve_input_precision=True).batch(np.arange(1))
    np.testing.assert_allclose(x[0, 0], values / 32767.5 - 1, atol=1e-6)


def test_a_damaged_picture_is_named_or_skipped(tmp_path, capsys):
    write_pictures(tmp_path / "a", 2)
    broken = write_pictures(tmp_path / "b", 2) / "000.png"
    broken.write_bytes(broken.read_bytes()[:90])
    for _ in range(2):  # before and after a cache exists
        assert "b/000.png" in refusal(capsys, "inspect", tmp_path)
        assert cli("inspect", tmp_path, "--skip_damaged")["classes"] == {"a": 2, "b": 1}


def test_a_huge_picture_is_refused_from_its_header(tmp_path, capsys):
    content = bytearray(encoded(Image.new("L", (8, 8))))
    content[16:24] = struct.pack(">II", 40_000, 40_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (write_pictures(tmp_path, 1) / "huge.png").write_bytes(content)
    assert "huge.png: larger than the limit" in refusal(capsys, "inspect", tmp_path)


def test_mistakes_give_one_line(tmp_path, pictures, capsys):
    for words, cause in [
        ([tmp_path], "no pictures"),
        (["--train_data_dir", tmp_path / "typo"], "does not exist"),
        ([tmp_path / "typo.parquet"], "does not exist"),
        ([pictures, "--split", "tset"], "choose one of train"),
        ([pictures, "--resolution", "100000"], "2048"),
        ([], "--train_data_dir"),
    ]:
        assert cause in refusal(capsys, "inspect", *words)


def test_decoding_happens_once_until_a_file_changes(tmp_path, monkeypatch):
    calls, decode = [], cache.read_pixels
    monkeypatch.setattr(cache, "read_pixels", lambda *arguments: calls.append(1) or decode(*arguments))
    first = read(train_data_dir=write_pictures(tmp_path, 3))
    assert read(train_data_dir=tmp_path).digest == first.digest and len(calls) == 3
    before = os.stat(tmp_path / "000.png")
    write_pictures(tmp_path, 1, seed=7)
    os.utime(tmp_path / "000.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(train_data_dir=tmp_path).digest != first.digest


def test_each_epoch_shows_each_picture_once_in_a_new_order(pictures):
    data = read(train_data_dir=pictures)
    stream = PictureStream(
        TrainingSet(SimpleNamespace(pairing=None), data, np.arange(20), data, np.arange(0)),
        0,
        False,
        torch.device("cpu"),
        0,
    )
    everything = data.batch(np.arange(20))
    shown = torch.cdist(stream.batch(0, 40)[0].flatten(1), everything.flatten(1)).argmin(1).tolist()
    assert sorted(shown[:20]) == sorted(shown[20:]) == list(range(20)) and shown[:20] != shown[20:]
    assert torch.equal(stream.batch(17, 6)[0], everything[shown[17:23]])
    stream.flip = True
    flipped = (stream.batch(0, 40)[0] == everything[shown].flip(3)).flatten(1).all(1)
    assert 10 < flipped.sum() < 30
