"""A Hub id means what `datasets.load_dataset` says that it means, and a part of a download is never trained on."""

import io
import json
import tarfile
import time
import zipfile

import datasets
import numpy as np
import pytest
from huggingface_hub import HfFileSystem, constants
from PIL import Image
from support import cli, encoded, pixels_of, python, quick_config, random_pixels, read, refusal

from ddpm_hf import DataConfig, InputError, train
from ddpm_hf.data.sources import open_source

REPO = "them/data"


@pytest.fixture
def hub(hub, tmp_path, monkeypatch):
    """The loopback Hub, for `datasets` too, with empty caches and no waiting between retries."""
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", hub.env["HF_DATASETS_CACHE"])
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    monkeypatch.setattr(constants, "HF_HOME", hub.env["HF_HOME"])
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.chdir(tmp_path)
    HfFileSystem.clear_instance_cache()
    return hub


@pytest.fixture
def offline(monkeypatch):
    def switch(on=True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", on)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", on)

    return switch


def serve(hub, files):
    hub.files[REPO], hub.private[REPO] = files, False


def stack(seeds):
    return np.stack([random_pixels(seed=seed) for seed in seeds])


def png(seed):
    return encoded(Image.fromarray(random_pixels(seed=seed)))


def parquet(seeds, **columns):
    table = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, stack(seeds))), **columns})
    table.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def npy(seeds):
    np.save(buffer := io.BytesIO(), stack(seeds))
    return buffer.getvalue()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def shard(seeds):
    fields = ({f"{seed}.png": png(seed), f"{seed}.cls": b"%d" % (seed % 2)} for seed in seeds)
    return tarred({name: content for example in fields for name, content in example.items()})


def card(**metadata):
    return {"README.md": f"---\n{json.dumps(metadata)}\n---\n".encode()}


def configuration(name, **paths):
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in paths.items()]}


def loose(*folders):
    return {f"{folder}/{seed}.png": png(seed + 10 * place) for place, folder in enumerate(folders) for seed in (0, 1)}


def declared():
    """Two configurations, and class names that only the card has."""
    splits = ("train", "test", "extra")
    names = [f"{name}/{split}-0.parquet" for name in ("default", "other") for split in splits]
    kind = {"name": "kind", "dtype": {"class_label": {"names": {"0": "cat", "1": "dog"}}}}
    return {name: parquet([seed, seed + 9], kind=[1, 1]) for seed, name in enumerate(names)} | card(
        configs=[
            configuration(name, **{split: f"{name}/{split}-*" for split in splits}) for name in ("default", "other")
        ],
        dataset_info={
            "features": [{"name": "image", "dtype": "image"}, kind],
            "splits": [{"name": split, "num_examples": 2, "num_bytes": 500} for split in splits],
        },
    )


FIGURES = {f"figures/{seed}.png": png(seed) for seed in (90, 91, 92)}
LAYOUTS = {
    "declared": declared,
    "figures beside shards": lambda: FIGURES | {"data/train-00000-of-00001.parquet": parquet(range(5))},
    "a cover beside tars": lambda: {"cover.png": png(90), "0.tar": shard(range(5)), "1.tar": shard(range(5, 8))},
    "a star stays in its folder": lambda: (
        {"data/a.parquet": parquet([0, 1]), "data/old/a.parquet": parquet([2])}
        | card(configs=[configuration("default", train="data/*.parquet")])
    ),
    "patterns keep their order": lambda: (
        {"a.parquet": parquet([0]), "b.parquet": parquet([1, 2])}
        | card(configs=[configuration("default", train=["b.parquet", "a.parquet"])])
    ),
    "a file with no split's name": lambda: {
        f"{name}.parquet": parquet([seed]) for seed, name in enumerate(("train", "dev", "scratch"))
    },
    "nested classes": lambda: loose("pets/cat", "pets/dog", "wild/fox"),
    "classes in each split": lambda: loose("train/cat", "train/dog", "test/cat", "test/dog"),
    "a class that one split lacks": lambda: loose("train/cat", "train/fox", "test/cat", "test/dog"),
    "zips": lambda: {"train.zip": zipped(loose("photos")), "test.zip": zipped({"photos/a.png": png(7)})},
    "metadata": lambda: (
        loose("train", "test")
        | {f"{split}/metadata.csv": b"file_name,label\n1.png,a\n0.png,a\n" for split in ("train", "test")}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_rows_and_classes_are_those_of_load_dataset(layout, hub, tmp_path):
    serve(hub, LAYOUTS[layout]())
    tables = datasets.load_dataset(REPO, cache_dir=tmp_path / "theirs")
    with pytest.raises(InputError, match=f"choose one of {', '.join(tables)} with split"):
        open_source(DataConfig(dataset_name=REPO, split="typo"))
    for split, table in tables.items():
        pictures = table["png" if "png" in table.features else "image"]
        assert np.array_equal(pixels_of(dataset_name=REPO, split=split), np.stack(list(pictures)))
        source = open_source(DataConfig(dataset_name=REPO, split=split))
        column = next((name for name in ("label", "kind", "cls") if name in table.features), None)
        labels = list(table[column]) if column else []
        if names := getattr(table.features.get(column), "names", None):
            assert source.class_names == names and source.labels.tolist() == labels
        else:
            assert [source.class_names[label] for label in source.labels if label >= 0] == list(map(str, labels))


def test_class_folders_in_zips(hub, tmp_path):
    """`load_dataset` fails on their labels, so it answers for the rows alone."""
    serve(hub, {"train.zip": zipped(loose("fox", "cat")), "test.zip": zipped(loose("dog", "cat"))})
    table = datasets.load_dataset(REPO, split="train", drop_labels=True, cache_dir=tmp_path / "theirs")
    assert np.array_equal(pixels_of(dataset_name=REPO), np.stack(list(table["image"])))
    source = open_source(DataConfig(dataset_name=REPO))
    assert source.class_names == ["cat", "dog", "fox"]
    assert (source.labels.tolist(), source.held_out.labels.tolist()) == ([0, 0, 2, 2], [0, 0, 1, 1])


def test_class_names_that_no_row_has_are_no_classes(hub):
    serve(hub, loose("train", "test"))
    assert set(datasets.load_dataset(REPO, split="train")["label"]) == {None}
    with pytest.raises(InputError, match="has no classes"):
        open_source(DataConfig(dataset_name=REPO), need_labels=True)


def test_a_webdatasets_json_gives_labels(hub):
    fields = ({f"{seed}.png": png(seed), f"{seed}.json": b'{"label": "a", "width": 8}'} for seed in range(2))
    serve(hub, {"0.tar": tarred({name: content for example in fields for name, content in example.items()})})
    assert cli("inspect", REPO)["classes"] == {"a": 2}


def test_only_the_needed_splits_are_downloaded(hub, tmp_path):
    serve(hub, declared())
    assert cli("inspect", REPO)["classes"] == {"cat": 0, "dog": 2}
    assert hub.downloaded == {"README.md", "default/train-0.parquet"}
    assert train(quick_config(None, tmp_path / "run", dataset_name=REPO, max_train_steps=1)).held_out_loss
    assert hub.downloaded == {"README.md", "default/train-0.parquet", "default/test-0.parquet"}
    assert f"- {REPO}" in (tmp_path / "run/README.md").read_text()
    assert list(datasets.load_dataset(REPO)) == ["train", "test", "extra"]  # its own cache is not narrowed


@pytest.mark.parametrize("layout", ["classes in each split", "metadata"])
def test_loose_pictures_of_other_splits_are_not_downloaded(layout, hub):
    serve(hub, files := LAYOUTS[layout]())
    cli("inspect", REPO)
    assert hub.downloaded == {name for name in files if name.startswith("train/")}


def test_configurations(hub, capsys):
    serve(hub, declared())
    assert np.array_equal(pixels_of(dataset_name=REPO, dataset_config_name="other"), stack([3, 12]))
    assert "one of default, other with --dataset_config_name" in refusal(
        capsys, "inspect", REPO, "--dataset_config_name=typo"
    )
    hub.files[REPO] |= card(configs=[configuration(name, train="other/train-*") for name in ("a", "b")])
    assert "one of a, b with --dataset_config_name" in refusal(capsys, "inspect", REPO)


def test_a_clone_is_read_as_its_card_says(hub, tmp_path, capsys):
    serve(hub, files := declared() | {"default/train-old/0.parquet": parquet([50], kind=[0])})
    for name, content in files.items():
        (tmp_path / "clone [1]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone [1]" / name).write_bytes(content)
    assert cli("inspect", "clone [1]")["classes"] == {"cat": 0, "dog": 2}
    for options in ({}, {"split": "extra"}, {"dataset_config_name": "other"}):
        assert read(dataset_name="clone [1]", **options).digest == read(dataset_name=REPO, **options).digest
    assert "one of default, other" in refusal(capsys, "inspect", "clone [1]", "--dataset_config_name=typo")


def test_a_run_on_plain_shards_resumes_from_the_hub(hub, tmp_path):
    """Read as a folder, the shards give the rows and the order that a Hub id has always given."""
    serve(hub, files := {f"data/train-0000{n}-of-00003.parquet": parquet(range(4 * n, 4 * n + 4)) for n in (2, 0, 1)})
    (tmp_path / "clone/data").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "clone" / name).write_bytes(content)
    assert np.array_equal(pixels_of(dataset_name=REPO), stack(range(12)))
    train(quick_config("clone", "run", max_train_steps=2))
    options = {"dataset_name": REPO, "max_train_steps": 3, "resume_from_checkpoint": "latest"}
    assert train(quick_config(None, "run", **options)).steps == 3


@pytest.mark.parametrize(
    "beside",
    [
        {},
        {"classes.txt": b"cat\ndog\n"},
        card(configs=[configuration("default", train="train.npy", test="test.npy")]),
        card(configs=[configuration("default", train="tr*.npy", test="te*.npy")]),
    ],
    ids=["alone", "text", "card", "patterns"],
)
def test_numpy_files_are_read_as_a_folder(beside, hub):
    serve(hub, {"train.npy": npy(range(5)), "test.npy": npy(range(5, 7))} | beside)
    assert np.array_equal(pixels_of(dataset_name=REPO), stack(range(5)))
    source = open_source(DataConfig(dataset_name=REPO))
    assert (source.name, source.hub_id, len(source.held_out)) == (REPO, REPO, 2)


FORTY = {
    "pictures": lambda: {f"{seed:02d}.png": png(seed) for seed in range(40)},
    "shards": lambda: {f"{seed:02d}.parquet": parquet([seed]) for seed in range(40)},
    "arrays": lambda: {f"{seed:02d}.npy": npy([seed]) for seed in range(40)},
}


@pytest.mark.parametrize("kind", FORTY)
def test_a_download_that_stops_partway_is_never_used(kind, hub, offline, capsys):
    serve(hub, FORTY[kind]())
    hub.downloads_left = 10
    for _ in range(2):
        assert "429" in refusal(capsys, "inspect", REPO)
    assert len(hub.downloaded) == 10
    offline()
    assert REPO in refusal(capsys, "inspect", REPO)
    offline(False)
    hub.downloads_left = None
    assert np.array_equal(pixels_of(dataset_name=REPO), stack(range(40)))
    offline()
    assert np.array_equal(pixels_of(dataset_name=REPO), stack(range(40)))


@pytest.mark.parametrize("kind", FORTY)
def test_a_short_list_of_siblings_loses_nothing(kind, hub):
    serve(hub, FORTY[kind]())
    hub.max_siblings = 10
    assert cli("inspect", REPO)["count"] == 40


def test_a_snapshot_that_lost_a_file_is_refused_offline(hub, offline, tmp_path, capsys):
    serve(hub, {"0.npy": npy([0]), "1.npy": npy([1])})
    cli("inspect", REPO)
    next(tmp_path.rglob("1.npy")).unlink()
    offline()
    assert "lacks 1 files, such as 1.npy" in refusal(capsys, "inspect", REPO)


def test_a_split_with_fewer_rows_than_its_card_says_is_refused(hub, capsys):
    serve(hub, declared() | {"default/train-0.parquet": parquet([0], kind=[1])})
    with pytest.raises(datasets.exceptions.NonMatchingSplitsSizesError):
        datasets.load_dataset(REPO)
    assert "another number of rows than the card says" in refusal(capsys, "inspect", REPO)


def test_offline_a_split_that_was_never_downloaded_is_missed_and_not_forgotten(hub, offline, tmp_path):
    serve(hub, declared())
    cli("inspect", REPO)
    offline()
    assert "an earlier download is used" in cli("inspect", REPO)["notes"][1]
    with pytest.raises(InputError, match="split test of them/data.*no complete download"):
        train(quick_config(None, tmp_path / "run", dataset_name=REPO))
    with pytest.raises(InputError, match="OfflineModeIsEnabled"):
        read(dataset_name=REPO, dataset_config_name="other")


def test_what_load_dataset_has_cached_is_used_offline(hub, offline):
    serve(hub, declared())
    datasets.load_dataset(REPO)
    offline()
    source = open_source(DataConfig(dataset_name=REPO))
    assert (len(source), len(source.held_out), source.class_names) == (2, 2, ["cat", "dog"])


def test_a_new_commit_is_read_anew(hub):
    for seed in (0, 1):
        serve(hub, {"train.parquet": parquet([seed])})
        assert np.array_equal(pixels_of(dataset_name=REPO), stack([seed]))


@pytest.mark.parametrize("has_card", [True, False])
@pytest.mark.parametrize("has_token", [True, False])
def test_a_gates_reason_reaches_the_user(has_token, has_card, hub, capsys, monkeypatch):
    serve(hub, declared() if has_card else {"train.npy": npy([0])})
    hub.gates[REPO] = "Your request is awaiting a review from the authors."
    if not has_token:
        monkeypatch.delenv("HF_TOKEN")
    message = refusal(capsys, "inspect", REPO)
    assert hub.gates[REPO] in message and ("ask for access" if has_token else "must be authenticated") in message


def test_a_mistyped_name_is_reported_as_a_missing_folder_too(hub, capsys):
    assert "from the Hub, and no folder has that name" in refusal(capsys, "inspect", "photso")


@pytest.mark.parametrize("files", [declared, LAYOUTS["zips"], FORTY["arrays"]], ids=["shards", "zips", "arrays"])
def test_cache_dir_holds_all_that_is_written(files, hub, offline, tmp_path):
    serve(hub, files())
    count = cli("inspect", REPO, "--cache_dir=elsewhere")["count"]
    assert [path.name for path in tmp_path.iterdir()] == ["elsewhere"]
    assert hub.env["HF_HUB_CACHE"] == constants.HF_HUB_CACHE
    offline()
    assert cli("inspect", REPO, "--cache_dir=elsewhere")["count"] == count


WATCHED = """
import sys
hosts = set()
def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        hosts.add(host := arguments[0] if event == "socket.getaddrinfo" else arguments[1][0])
        if host != "127.0.0.1":
            raise OSError("only the loopback Hub may be asked")
sys.addaudithook(watch)
from ddpm_hf.cli import main
assert main(["inspect", "them/data"]) == 0 and hosts == {"127.0.0.1"}, hosts
"""


@pytest.mark.slow
def test_a_process_with_only_the_hubs_environment_asks_no_other_host(hub, tmp_path):
    serve(hub, declared())
    assert "2 pictures from them/data" in python("-c", WATCHED, env=hub.env, cwd=tmp_path).stdout
