"""No name makes data vanish, whatever holds it; and our own outputs are never data."""

import io
import os
import struct
import tarfile
import zipfile

import datasets
import numpy as np
import pytest
from PIL import Image
from support import (
    cli,
    contents,
    encoded,
    make_pipeline,
    pixels_of,
    quick_config,
    random_pixels,
    refusal,
    write_pictures,
)

from ddpm_hf import DataConfig, train
from ddpm_hf.data import archives
from ddpm_hf.data.sources import open_source
from ddpm_hf.data.training_set import load_training_set

STACK = np.stack([random_pixels(seed=seed) for seed in range(6)])


def png(seed):
    return encoded(Image.fromarray(random_pixels(seed=seed)))


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return path


def write_table(path, seeds, **columns):
    path.parent.mkdir(exist_ok=True, parents=True)
    datasets.Dataset.from_dict(
        {"image": [Image.fromarray(random_pixels(seed=seed)) for seed in seeds], **columns}
    ).to_parquet(path)
    return path


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (["2023", "2024", "test-shoot"], 3),
        (["train", "test", "extra"], 3),
        (["mnist_train", "mnist_test"], 1),
        (["data/train-00000-of-00002", "data/train-00001-of-00002", "data/unsupervised-00000-of-00001"], 2),
    ],
)
@pytest.mark.parametrize("suffix", ["parquet", "zip", "tar"])
def test_names_are_splits_only_if_all_are(names, count, suffix, tmp_path):
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(names):
        path = tmp_path / f"{name}.{suffix}"
        write_table(path, [seed]) if suffix == "parquet" else write_archive(path, {"0.png": png(seed)})
    report = cli("inspect", tmp_path)
    assert report["count"] == count and any("splits" in note for note in report["notes"]) == (count < len(names))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_an_archive_is_the_folder_that_it_holds(name, pictures, tmp_path):
    members = {f"photos/{name}": content for name, content in sorted(contents(pictures).items())}
    junk = {"__MACOSX/photos/cat/._000.png": b"\0", "photos/notes.txt": b"hello", "../../escape.txt": b"x"}
    archive = write_archive(tmp_path / name, members | junk)
    for data in (archive, tmp_path):
        assert np.array_equal(pixels_of(dataset_name=data), pixels_of(dataset_name=pictures))
        assert cli("inspect", data)["classes"] == {"cat": 10, "dog": 10}


def test_webdataset_shards_mix_suffixes_and_carry_labels(tmp_path):
    jpeg = encoded(Image.fromarray(random_pixels()), "JPEG")
    write_archive(tmp_path / "0.tar", {"0.jpg": jpeg, "0.cls": b"3", "1.png": png(1), "1.cls": b"10"})
    write_archive(tmp_path / "1.tar", {"2.png": png(2), "2.cls": b"3"})
    assert list(cli("inspect", tmp_path)["classes"].items()) == [("3", 2), ("10", 1)]


def test_an_example_with_two_pictures_needs_a_choice(tmp_path, capsys):
    shard = write_archive(
        tmp_path / "0.tar",
        {f"{key}.{part}.png": png(key + 3 * len(part)) for key in (0, 1) for part in ("rgb", "mask")},
    )
    assert "mask.png, rgb.png with --image_column" in refusal(capsys, "inspect", shard)
    assert np.array_equal(pixels_of(dataset_name=shard, image_column="rgb.png")[1], random_pixels(seed=10))


def test_archives_past_the_limits_are_refused_from_their_headers(tmp_path, monkeypatch, capsys):
    bomb = tarfile.TarInfo("a.png")
    bomb.size = 3 * 10**9
    (tmp_path / "bomb.tar").write_bytes(bomb.tobuf())
    assert "limit of 2 GB" in refusal(capsys, "inspect", tmp_path / "bomb.tar")
    (tmp_path / "many.zip").write_bytes(b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, 10**8, 10**8, 0, 0))
    assert "limit of 2,000,000 members" in refusal(capsys, "inspect", tmp_path / "many.zip")
    monkeypatch.setattr(archives, "MAX_TOTAL_BYTES", 300)
    assert "unpacks to more than" in refusal(
        capsys, "inspect", write_archive(tmp_path / "a.tar.gz", {"a.png": png(0), "b.png": png(1)})
    )


@pytest.mark.parametrize("layout", ["channels last", "channels first", "float", "one a file", "npz", "column", "lists"])
def test_arrays(layout, tmp_path):
    if layout == "npz":
        np.savez_compressed(tmp_path / "a.npz", x_train=STACK, y_train=[0, 1] * 3, x_test=STACK[:2], y_test=[1, 1])
        assert cli("inspect", tmp_path)["classes"] == {"0": 3, "1": 3}
    elif layout in ("column", "lists"):
        features = datasets.Features(pixels=datasets.Array3D((8, 8, 3), "uint8")) if layout == "column" else None
        datasets.Dataset.from_dict({"pixels": STACK.tolist()}, features).to_parquet(tmp_path / "a.parquet")
    elif layout == "one a file":
        for number, pixels in enumerate(STACK):
            np.save(tmp_path / f"{number}.npy", pixels)
    else:
        np.save(
            tmp_path / "a.npy", {"channels first": STACK.transpose(0, 3, 1, 2), "float": STACK / 255}.get(layout, STACK)
        )
    assert np.array_equal(pixels_of(dataset_name=tmp_path), STACK)


def test_rows_that_point_into_a_zip(tmp_path):
    archive = write_archive(tmp_path / "a.zip", {"a.png": png(0)})
    table = datasets.Dataset.from_dict({"image": [{"path": f"zip://a.png::{archive}", "bytes": None}]})
    table.to_parquet(tmp_path / "rows.parquet")
    assert np.array_equal(pixels_of(dataset_name=tmp_path / "rows.parquet"), STACK[:1])


@pytest.mark.parametrize("name", ["a.parquet", "a.tar.gz", "a.npz"])
def test_a_replaced_file_is_read_anew_even_with_the_old_date(name, tmp_path):
    path = tmp_path / name
    for seed in (0, 1):
        if name == "a.npz":
            np.savez(path, STACK[seed : seed + 1])
        else:
            write_table(path, [seed]) if name == "a.parquet" else write_archive(path, {"a.png": png(seed)})
        os.utime(path, (10**9, 10**9))
        assert np.array_equal(pixels_of(dataset_name=path)[0], STACK[seed])


class TestMetadata:
    @pytest.fixture
    def data(self, tmp_path):
        write_pictures(tmp_path / "batch1", 2)
        write_pictures(tmp_path / "batché", 1, seed=1)
        return tmp_path

    @pytest.mark.parametrize(
        "text",
        [
            "file_name,label\nbatch1/000.png,cat\nbatch1/001.png,dog\nbatché/000.png,cat\n",
            "\ufeffMy photos;;\r\n;;\r\nFile_Name;Label;\r\nbatch1\\000.png;cat ;\r\n;;\r\n"
            './batch1/001.png;"dog";\r\nbatche\u0301/000.png;cat;',
            "label\tfile_name\rcat\tbatch1/000.png\rdog\tbatch1/001.png\rcat\tbatché/000.png",
        ],
        ids=["plain", "spreadsheet", "tabs"],
    )
    def test_csv(self, text, data):
        (data / "metadata.csv").write_bytes(text.encode())
        for flags in ([], ["--label_column=label"]):
            assert cli("inspect", data, *flags)["classes"] == {"cat": 2, "dog": 1}

    def test_a_picture_without_a_row_stays_and_a_misspelt_row_is_named(self, data, capsys):
        (data / "batch1/metadata.jsonl").write_text(
            '{"file_name": "000.png", "kind": 1}\n\n{"file_name": "001.png", "kind": 1.0}'
        )
        report = cli("inspect", data)
        assert (report["count"], report["classes"]) == (3, {"1": 2}) and "no label" in report["notes"][0]
        (data / "metadata.csv").write_text("file_name,kind\nbatche/000.png,2\n")
        assert "batche/000.png" in refusal(capsys, "inspect", data, "--label_column=kind")

    def test_captions_are_no_classes_and_a_broken_file_matters_only_for_labels(self, data, capsys):
        (data / "metadata.csv").write_text("file_name,text\nbatch1/000.png,a cat\nbatch1/001.png,a dog\n")
        assert list(cli("inspect", data)["classes"]) == ["batch1", "batché"]
        (data / "metadata.csv").write_bytes("file_name,text\nbatché/000.png,a\n".encode("cp1252"))
        assert "not UTF-8" in cli("inspect", data)["notes"][0]
        assert "not UTF-8" in refusal(capsys, "inspect", data, "--label_column=text")


def test_a_flag_with_no_effect_and_an_empty_path_are_refused(pictures, tmp_path, capsys, monkeypatch):
    for flag in ("--label_column", "--image_column", "--dataset_config_name"):
        assert f"{flag} has no effect" in refusal(capsys, "inspect", "--dataset_name", pictures, flag, "x")
    assert "each name the data" in refusal(capsys, "inspect", "--dataset_name", pictures, "--train_data_dir", "x")
    monkeypatch.chdir(write_pictures(tmp_path, 1))
    for words in (
        ["inspect", ""],
        ["inspect", "--train_data_dir", ""],
        ["train", pictures, "--output_dir", ""],
        ["sample", ""],
    ):
        assert "empty" in refusal(capsys, *words)


def test_an_unreadable_folder_is_named(pictures, capsys, monkeypatch):
    scandir = os.scandir

    def denying(path):
        if str(path).endswith("dog"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    assert refusal(capsys, "inspect", pictures).endswith("dog: Permission denied")


def test_our_outputs_and_trash_are_never_data(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path, 8))
    for trash in (".Trash-1000/files", "$RECYCLE.BIN"):
        write_pictures(tmp_path / trash, 2)
    train(quick_config(".", "model", max_train_steps=1))
    train(quick_config(".", ".", max_train_steps=1))
    cli("sample", "model", "--num_inference_steps=1")
    cli("sample", "model", "--num_inference_steps=1", "--output_dir=.")
    cli("figure", "forward", "model", "--image=000.png")
    cli("tune", "model", "--output_dir=tuned", "--step_counts=2", "--num_images=4")
    assert cli("inspect", ".")["count"] == 8 and cli("inspect", "samples")["count"] == 16


class TestSamplesAreADataset:
    @pytest.fixture
    def model(self, tmp_path):
        make_pipeline(["daisy", "rose"]).save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    def test_for_datasets_and_for_us(self, model, tmp_path):
        cli("sample", model, "--class_labels", "rose", "0", "--num_images=5", "--output_dir", tmp_path / "out")
        table = datasets.load_dataset("imagefolder", data_dir=tmp_path / "out", split="train")
        assert list(table["label"]) == ["rose", "daisy", "rose", "daisy", "rose"]
        assert cli("inspect", tmp_path / "out")["classes"] == {"daisy": 2, "rose": 3}
        write_pictures(tmp_path / "real", 2)
        write_pictures(tmp_path / "more", 1)
        assert open_source(DataConfig(train_data_dir=tmp_path), need_labels=True).class_names == ["more", "real"]
        cli("sample", model, "--num_images=1", "--output_dir", tmp_path / "out", "--overwrite_output_dir")
        assert not (tmp_path / "out/metadata.jsonl").exists()

    def test_classes_share_no_noise_across_calls(self, model, tmp_path):
        for name in ("daisy", "rose"):
            cli("sample", model, "--class_labels", name, "--output_dir", tmp_path / name)
        daisies, roses = (pixels_of(dataset_name=tmp_path / name) for name in ("daisy", "rose"))
        assert abs(np.corrcoef(*((x - x.mean(0)).flatten() for x in (daisies, roses)))[0, 1]) < 0.2


def test_inspect_shows_every_class(tmp_path, capsys):
    for number in range(12):
        (tmp_path / f"class{number:02d}").mkdir()
        for copy in range(30 if number == 0 else 1):
            Image.new("L", (8, 8), 10 * number).save(tmp_path / f"class{number:02d}/{copy}.png")
    sheet = np.asarray(Image.open(cli("inspect", tmp_path)["grid"]))
    assert sheet[30::66, 30].tolist() == list(range(0, 120, 10))


def test_duplicates_are_counted_and_never_on_both_sides(tmp_path):
    for name in ("all/a", "all/b", "split/train", "split/test"):
        write_pictures(tmp_path / name, 100 if "test" not in name else 103)
    assert cli("inspect", tmp_path / "all")["duplicates"] == 100
    for name, counts in (("all", (196, 2)), ("split", (100, 3))):
        config = DataConfig(train_data_dir=tmp_path / name)
        corpus = load_training_set(open_source(config), config, (8, 8), None, True)
        seen, unseen = corpus.pictures.rows[corpus.indices], corpus.held_out.rows[corpus.held_out_indices]
        assert (len(seen), len(unseen)) == counts and not {*map(bytes, seen)} & {*map(bytes, unseen)}
