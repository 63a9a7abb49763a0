"""Data is read as its owner means it, or else refused with both readings and the flag that picks one."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import cli, encoded, python, random_pixels, read, refusal, write_pictures

from ddpm_hf import InputError


def png(seed):
    return encoded(Image.fromarray(random_pixels(seed=seed)))


def pack(path, count, prefix="packed"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"image": [{"bytes": png(n), "path": None} for n in range(count)]}), path)
    elif path.suffix == ".npy":
        np.save(path, np.stack([random_pixels(seed=n) for n in range(count)]))
    else:
        with zipfile.ZipFile(path, "w") as archive:
            for n in range(count):
                archive.writestr(f"{prefix}{n:03}.png", png(n))


@pytest.mark.parametrize("suffix", [".parquet", ".zip", ".npy"])
def test_figures_beside_the_data_are_strays_and_two_sets_are_a_question(suffix, tmp_path):
    pack(tmp_path / f"data/all{suffix}", 24)
    write_pictures(tmp_path / "assets", 2, (200, 200))
    assert len(read(train_data_dir=tmp_path)) == 24
    write_pictures(tmp_path / "assets", 20)
    with pytest.raises(InputError, match=rf"two sets of pictures: 24 .* 20 .*data_files='\*\*/\*{suffix}'"):
        read(train_data_dir=tmp_path)
    assert [len(read(train_data_dir=tmp_path, data_files=f"**/*{end}")) for end in (suffix, ".png")] == [24, 20]


def test_an_archive_that_was_unpacked_in_place_and_a_table_of_notes_are_no_second_set(tmp_path):
    write_pictures(tmp_path / "pictures", 20)
    pack(tmp_path / "pictures.zip", 20, prefix="")
    pq.write_table(pa.table({"score": range(500)}), tmp_path / "scores.parquet")
    assert len(read(train_data_dir=tmp_path)) == 20


def test_most_bytes_in_an_unknown_format_is_a_question_but_videos_and_raw_files_are_not(tmp_path):
    write_pictures(tmp_path, 3)
    for name in ("holiday.mp4", "000.CR2", "notes.txt", "model.safetensors"):
        (tmp_path / name).write_bytes(b"x" * 10**5)
    assert len(read(train_data_dir=tmp_path)) == 3
    (tmp_path / "all.h5").write_bytes(b"\x89HDF" + bytes(10**5))
    with pytest.raises(InputError, match="such as all.h5.*data_files"):
        read(train_data_dir=tmp_path)
    assert len(read(train_data_dir=tmp_path, data_files="*.png")) == 3


def tar_of(numbers, kind=tarfile.USTAR_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=kind) as tar:
        for number in numbers:
            entry = tarfile.TarInfo(f"{'é' * (kind == tarfile.PAX_FORMAT)}{number}.png")
            entry.size = len(body := png(number))
            tar.addfile(entry, io.BytesIO(body))
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_is_read_whole_or_not_at_all(suffix, kind, tmp_path):
    def count(content):
        (path := tmp_path / f"data{suffix}").write_bytes(gzip.compress(content) if "gz" in suffix else content)
        return len(read(dataset_name=path))

    whole = tar_of(range(6), kind)
    assert count(whole) == 6 and count(whole + tar_of(range(6, 9), kind)) == 9
    end = len(whole.rstrip(b"\0"))
    spoilt = whole[:2048] + b"damage" + whole[2054:]
    for content in (spoilt, *(whole[:size] for size in range(768, end, 256))):
        with pytest.raises(InputError, match="cannot read .*data.tar"):
            count(content)


@pytest.mark.parametrize(
    ("shape", "advice"), [((20, 3072), "20, 32, 32, 3"), ((900, 784), "900, 28, 28, 1"), ((40, 2914), "N, H")]
)
def test_flattened_pictures_are_not_one_picture(shape, advice, tmp_path):
    np.savez(tmp_path / "flat.npz", data=np.zeros(shape, np.uint8), labels=np.arange(shape[0]) % 4)
    with pytest.raises(InputError, match=rf"reshape it to \({advice}"):
        read(dataset_name=tmp_path / "flat.npz")


def test_a_second_array_is_a_column_unless_it_is_a_further_part(tmp_path):
    images = np.stack([random_pixels(seed=n) for n in range(6)])
    np.savez(file := tmp_path / "data.npz", images=images, masks=images[..., 0])
    with pytest.raises(InputError, match="one of images, masks with image_column"):
        read(dataset_name=file)
    assert np.array_equal(read(dataset_name=file, image_column="images").pixels(np.arange(6)), images)
    np.savez(file, images, 255 - images)
    with pytest.raises(InputError, match="one of arr_0, arr_1"):
        read(dataset_name=file)
    np.savez(file, part1=images, part2=255 - images)
    assert len(read(dataset_name=file)) == 12


def test_masks_in_a_second_folder_are_not_a_class(tmp_path):
    for name in ("images", "masks"):
        write_pictures(tmp_path / name, 4)
    with pytest.raises(InputError, match=r"masks holds as many pictures as images.*'\*\*/images\*'"):
        read(train_data_dir=tmp_path)
    assert [len(read(train_data_dir=tmp_path, data_files=pattern)) for pattern in ("**/images*", "**")] == [4, 8]


@pytest.mark.parametrize(("labels", "expected"), [([0, 1, 2] * 2, {"0": 2, "1": 2, "2": 2}), (None, {})])
def test_stylegans_storage_folders_are_no_classes(labels, expected, tmp_path):
    names = [f"{n // 3:05}/img{n:08}.png" for n in range(6)]
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for number, name in enumerate(names):
            archive.writestr(name, png(number))
        archive.writestr("dataset.json", json.dumps({"labels": labels and [*zip(names, labels)]}))
    assert cli("inspect", tmp_path / "data.zip")["classes"] == expected


@pytest.mark.parametrize("in_table", [False, True])
def test_measurements_are_no_classes_unless_they_repeat_and_are_named(in_table, tmp_path):
    def classes(values, *flags):
        if in_table:
            rows = {"image": [{"bytes": png(n), "path": None} for n in range(6)], "label": values}
            pq.write_table(pa.table(rows), tmp_path / "data.parquet")
        else:
            write_pictures(tmp_path, 6)
            lines = "".join(f"{n:03}.png,{value}\n" for n, value in enumerate(values))
            (tmp_path / "metadata.csv").write_text(f"file_name,label\n{lines}")
        return read(train_data_dir=tmp_path, label_column="label" if flags else None).labels.tolist()

    measured = [0.37, 0.74, 1.11, 1.48, 1.85, 2.0]
    assert classes(measured) == classes([0.5, 1.0] * 3) == [-1] * 6
    assert classes([0.5, 1.0] * 3, "named") == [0, 1] * 3
    with pytest.raises(InputError, match="measurements such as 0.37"):
        classes(measured, "named")


def test_cifars_pickles_are_named_with_a_way_out(tmp_path, capsys):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({b"data": [0]}, 2))
    line = refusal(capsys, "inspect", tmp_path)
    assert "data_batch_1 is a pickle" in line and "uoft-cs/cifar10" in line


@pytest.mark.slow
@pytest.mark.parametrize("name", ["photo.heic", "photo"])
def test_without_the_extra_a_heic_file_gets_the_command_to_install_it(name, tmp_path):
    import pillow_heif

    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(write_pictures(tmp_path, 2) / name)
    program = "import sys; sys.modules['pillow_heif'] = None; from ddpm_hf.cli import main; main(sys.argv[1:])"
    assert "pip install pillow-heif" in python("-c", program, "inspect", tmp_path).stderr


def test_a_samples_folder_holds_only_samples(finished_run, tmp_path):
    result = cli("sample", finished_run, "--num_images=3", "--num_inference_steps=1", f"--output_dir={tmp_path}/out")
    assert result["grid"] == str(tmp_path / "out-grid.png") and len([*(tmp_path / "out").rglob("*.png")]) == 3
    files = {"train": f"{tmp_path}/out/**"}
    assert len(datasets.load_dataset("imagefolder", data_files=files, cache_dir=tmp_path / "cache")["train"]) == 3
