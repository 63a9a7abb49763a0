"""Random commands, kills and edits in one folder lose no byte of the user's, and leave the model that was reported."""

import contextlib
import io
import json
import os
import random
import shutil
import threading

import pytest
import torch
from diffusers import DiffusionPipeline
from support import contents, make_pipeline, quick_flags, steps_of, write_pictures

from ddpm_hf import load_pipeline
from ddpm_hf.cli import main

NEW_NAMES = ["notes.txt", "README.md", "model_card.md", "grid.png", "000001.png", "samples.png", "unet/notes.txt"]
NEW_NAMES += ["checkpoint-2/notes.txt", "previews/step-0000002.png", "next-run/log.jsonl"]
EDITED_NAMES = ["README.md", "model_card.md", "log.jsonl", "samples.png", "000000.png", "ddpm_hf_run.json"]
EDITED_NAMES += ["checkpoint-2/unet/config.json"]


def command(words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main([*map(str, words), "--json"])
    return json.loads(output.getvalue()) if code == 0 else None


def killed_command(words, folder, moment):
    """A kill leaves the folder as it was at that moment, so a copy made then takes its place afterwards."""
    image, mutex, calls = folder.with_name("image"), threading.RLock(), []

    def watching(function):
        def watched(*arguments, **options):
            with mutex:
                calls.append(function)
                if len(calls) == moment:
                    with contextlib.suppress(shutil.Error):  # the other thread's scratch files come and go
                        shutil.copytree(folder, image)
                return function(*arguments, **options)

        return watched

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, watching(getattr(os, name)))
        command(words)
    if image.exists():
        shutil.rmtree(folder)
        image.rename(folder)


class History:
    def __init__(self, seed, root):
        self.chance, self.folder = random.Random(seed), root / "run"
        self.data, self.network = write_pictures(root / "data", 4), root / "network"
        make_pipeline().unet.save_config(self.network)
        self.folder.mkdir()
        self.marks, self.steps, self.told = [], None, []

    def edit(self):
        mark = f"the user's own {len(self.marks)}.".encode()
        present = [name for name in EDITED_NAMES if (self.folder / name).exists()]
        path = self.folder / self.chance.choice(present if present and self.chance.random() < 0.6 else NEW_NAMES)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(b"\n" + mark + b"\n")
        self.marks.append(mark)
        self.told.append(f"edit {path}")

    def next_command(self):
        choose, folder = self.chance.choice, self.folder
        options = {"model": None, "model_config_name_or_path": self.network, "train_batch_size": 2}
        options |= {"checkpointing_steps": choose([1, 2]), "checkpoints_total_limit": choose([None, 1, 2])}
        train = ["train", *quick_flags(self.data, folder, max_train_steps=choose(range(1, 7)), **options)]
        return choose(
            [
                [*train, "--resume_from_checkpoint=latest"],
                [*train, "--resume_from_checkpoint=latest"],
                [*train, "--resume_from_checkpoint=checkpoint-2"],
                [*train, "--overwrite_output_dir", f"--seed={choose(range(9))}"],
                ["tune", folder, "--output_dir", folder, "--overwrite_output_dir", "--step_counts=2", "--num_images=4"],
                ["sample", folder, "--output_dir", folder, "--overwrite_output_dir", f"--num_images={choose([1, 3])}"],
                ["evaluate", folder, self.data, "--metrics=bpd", "--num_images=1", "--write_card"],
            ]
        )

    def act(self):
        if self.chance.random() < 0.25:
            return self.edit()
        words = self.next_command()
        self.told.append(" ".join(map(str, words)))
        if self.chance.random() < 0.35:
            killed_command(words, self.folder, self.chance.randint(1, 60))
            self.steps = None
            self.told.append("killed")
        elif (report := command(words)) and words[0] == "train":
            self.steps = report["steps"]

    def check(self):
        everything = b"".join(content for name, content in contents(self.folder).items() if ".ddpm-hf/" not in name)
        assert all(mark in everything for mark in self.marks), self.told
        assert self.steps is None or steps_of(self.folder) == self.steps, self.told
        if (self.folder / "model_index.json").exists():
            stock, ours = DiffusionPipeline.from_pretrained(self.folder), load_pipeline(self.folder, device="cpu")
            torch.testing.assert_close(stock.unet.state_dict(), ours.unet.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", [*range(int(os.environ.get("DDPM_HF_HISTORIES", 3))), 22])
@pytest.mark.slow
def test_a_random_history(seed, tmp_path):
    history = History(seed, tmp_path)
    for _ in range(20):
        history.act()
        history.check()
