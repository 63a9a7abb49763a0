"""Loads a Hub dataset through `datasets`, which decides its configurations, splits, rows and class names."""

import copy
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
from datasets.arrow_reader import ArrowReader
from datasets.exceptions import DataFilesNotFoundError, DatasetNotFoundError, NonMatchingSplitsSizesError
from datasets.utils.py_utils import temporary_assignment
from huggingface_hub.errors import HfHubHTTPError

from ..config.data import DataConfig
from ..errors import InputError, first_line, flag, server_reason
from ..runtime.storage import cache_root
from .files import METADATA_FILES

WHOLE = "all"  # the folder for splits that are prepared together; no split may have this name
# What `datasets` picks for the labels or notes that lie beside NumPy files, which it does not see.
TEXT_BUILDERS = ("text", "csv", "json", "xml", "harbor")


class HubDataset:
    """One configuration of a Hub dataset, whose splits are each downloaded when they are first loaded.

    `splits` maps each split to the folder where it is prepared, which `datasets` creates only once it is complete.
    A repository that `datasets` has no builder for has no `splits`, and is downloaded whole into `snapshot`.
    An index of both is stored, because without the Hub nothing else says which splits and files there should be.
    """

    def __init__(self, name: str, config: DataConfig) -> None:
        self.name, self.configuration = name, config.dataset_config_name
        self.cache_dir = os.path.expanduser(config.cache_dir) if config.cache_dir else None
        self.home = cache_root(config.cache_dir).absolute() / "hub" / name.replace("/", "--")
        self.builder: Any = None
        self.notes: list[str] = []
        stored = self.home / f"index-{uuid.uuid5(uuid.NAMESPACE_URL, self.configuration or '')}.json"
        try:
            with self._calling_the_hub(f"cannot load the dataset {name} from the Hub, and no folder has that name"):
                index = self._resolve()
        except InputError as error:
            if not stored.exists():
                raise
            index = json.loads(stored.read_text())
            self.notes.append(f"an earlier download is used: {error}")
        else:
            self.home.mkdir(parents=True, exist_ok=True)
            draft = self.home / uuid.uuid4().hex
            draft.write_text(json.dumps(index))
            draft.replace(stored)
        self.splits: dict[str, str] = index.get("splits", {})
        self.snapshot = Path(index["snapshot"]) if "snapshot" in index else None
        if self.snapshot and (missing := [file for file in index["files"] if not (self.snapshot / file).exists()]):
            raise InputError(f"the download of {name} lacks {len(missing):,} files, such as {missing[0]}; run again")

    def _resolve(self) -> dict[str, Any]:
        """Ask the Hub what the dataset holds, and return the index."""
        try:
            builder = datasets.load_dataset_builder(self.name, self.configuration, cache_dir=self.cache_dir)
        except FileNotFoundError as error:
            # The second is how `datasets` refuses a card that names a NumPy file.
            if isinstance(error, DataFilesNotFoundError) or re.search(r"\.np[yz]' with any", str(error)):
                return self._download_whole()
            raise
        if builder.name in TEXT_BUILDERS and any(file.endswith((".npy", ".npz")) for file in self._files(builder.hash)):
            return self._download_whole()
        self.builder = builder
        if os.path.exists(builder.cache_dir):  # the user has loaded all of it before
            return {"splits": dict.fromkeys(map(str, builder.info.splits), os.path.abspath(builder.cache_dir))}
        folder = self.home / builder.hash / builder.config.name
        parts = {str(split): split if _stands_alone(builder, split) else WHOLE for split in builder.config.data_files}
        return {"splits": {split: str(folder / str(part)) for split, part in parts.items()}}

    def _files(self, commit: str | None) -> list[str]:
        return huggingface_hub.list_repo_files(self.name, repo_type="dataset", revision=commit)

    def _download_whole(self) -> dict[str, Any]:
        commit = huggingface_hub.dataset_info(self.name).sha
        snapshot = huggingface_hub.snapshot_download(self.name, repo_type="dataset", revision=commit)
        return {"snapshot": snapshot, "files": self._files(commit)}

    def load(self, split: str) -> datasets.Dataset:
        """Return a split's table, downloading it first if need be."""
        folder = self.splits[split]
        with self._calling_the_hub(f"cannot download the split {split} of {self.name}"):
            if not os.path.exists(folder):
                if self.builder is None:
                    raise ConnectionError("the Hub cannot be used, and no complete download of it is in the cache")
                _prepare(copy.deepcopy(self.builder), Path(folder))
            info = datasets.DatasetInfo.from_directory(folder)
            prefix = info.dataset_name or info.builder_name
            table = datasets.Dataset(**ArrowReader(folder, info).read(prefix, split, info.splits.values()))
        if info.builder_name == "webdataset":  # its two columns of names are no classes, but a JSON field may be
            return table.remove_columns(["__key__", "__url__"]).flatten()
        return table

    @contextmanager
    def _calling_the_hub(self, failure: str) -> Iterator[None]:
        """Set the libraries up for a call, and turn any error of theirs into `failure` with its cause."""
        settings = huggingface_hub.constants
        try:
            with (
                # `datasets` applies its `cache_dir` to the tables that it makes, but not to its downloads.
                temporary_assignment(settings, "HF_HUB_CACHE", self.cache_dir or settings.HF_HUB_CACHE),
                # The viewer only repeats what the files say, from a host that mirrors and firewalls do not serve.
                temporary_assignment(datasets.config, "USE_PARQUET_EXPORT", False),
            ):
                yield
        except Exception as error:  # the two libraries, their HTTP client and Arrow each raise their own
            raise InputError(f"{failure}: {self._cause(error)}") from error

    def _cause(self, error: BaseException) -> str:
        """Explain a library's error, with the server's own words if it sent any."""
        if listed := re.search(r"(?:available configs|not found\. Available): \[(.*)\]", str(error)):
            return f"choose one of {listed[1].replace(chr(39), '')} with {flag('dataset_config_name')}"
        if isinstance(error, NonMatchingSplitsSizesError):
            return f"the files hold another number of rows than the card says: {error}"
        summary = first_line(error)
        if isinstance(error, DatasetNotFoundError) and "gated" in summary:  # `datasets` drops the gate's reason
            try:
                huggingface_hub.auth_check(self.name, repo_type="dataset")
            except HfHubHTTPError as refusal:
                error = refusal
        while error.__cause__ and not isinstance(error, HfHubHTTPError):
            error = error.__cause__
        reason = server_reason(error)
        return summary if reason in summary else f"{summary} ({reason})"


def _stands_alone(builder: Any, split: str) -> bool:
    """Tell whether a split is the same without the others. `imagefolder` gathers class folders from all of them."""
    files = builder.config.data_files
    if builder.name != "imagefolder" or any(file.endswith(METADATA_FILES) for file in files[split]):
        return True
    everything = [file for listed in files.values() for file in listed]
    own, every = ({(file.count("/"), file.split("/")[-2]) for file in listed} for listed in (files[split], everything))
    return own == every and not any(file.lower().endswith(".zip") for file in everything)


def _prepare(builder: Any, folder: Path) -> None:
    """Download and convert the split that `folder` is named for, or all splits. The builder is changed."""
    if (split := folder.name) != WHOLE:  # passing `data_files` instead would lose the card's types and row counts
        builder.config.data_files = datasets.data_files.DataFilesDict({split: builder.config.data_files[split]})
        declared = builder.info.splits or {}
        builder.info.splits = datasets.SplitDict({split: declared[split]}) if split in declared else None
    if builder.name == "imagefolder":
        # datasets 5.2 takes the class of a zip's picture from the zip's own folder, and fails on it. Where the zip's
        # path is None, it takes the picture's folder, from which it has made the class names.
        generate = builder._generate_examples
        builder._generate_examples = lambda files, **rest: generate(
            [(None if str(path).lower().endswith(".zip") else path, *others) for path, *others in files], **rest
        )
    builder.download_and_prepare(str(folder))
