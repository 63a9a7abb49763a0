import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from support import (
    ROOT,
    WEIGHTS,
    assert_identical,
    at_step,
    cli,
    quick_config,
    quick_flags,
    refusal,
    two_processes,
    whole_state,
    write_pictures,
)

from ddpm_hf import InputError, load_pipeline, train
from ddpm_hf.errors import RunError
from ddpm_hf.runs import run_folder
from ddpm_hf.runs.checkpoints import newest_whole
from ddpm_hf.runtime.exits import Interrupted
from ddpm_hf.training.denoising import DenoisingTask
from ddpm_hf.training.step import Stepper

SCRIPT = ROOT / "examples/train.py"
LATEST = {"resume_from_checkpoint": "latest"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2, "dropout": 0.2, "random_flip": True, "class_conditional": True},
        {"recipe": "paper", "mixed_precision": "no", "lr_scheduler": "cosine", "lr_warmup_steps": 2},
    ],
    ids=str,
)
def test_stopping_at_every_step_changes_no_bit(options, pictures, tmp_path, monkeypatch):
    train(quick_config(pictures, tmp_path / "whole", **options))
    broken = quick_config(pictures, tmp_path / "broken", save_images_epochs=1, **options, **LATEST)
    for step in range(1, 6):
        with monkeypatch.context() as patch, pytest.raises(Interrupted, match=f"saved at step {step}"):
            at_step(patch, step, lambda: os.kill(os.getpid(), signal.SIGINT))
            train(broken)
    train(broken)
    assert_identical(whole_state(tmp_path / "broken", 6), whole_state(tmp_path / "whole", 6))


def test_a_run_extends_as_if_it_had_been_longer(run, pictures, tmp_path, caplog):
    caplog.set_level("INFO")
    train(quick_config(pictures, tmp_path / "whole", max_train_steps=30))
    moved = shutil.copytree(pictures, tmp_path / "moved")
    train(quick_config(moved, run, max_train_steps=30, model=None, train_batch_size=None, **LATEST))
    assert_identical(whole_state(run, 30), whole_state(tmp_path / "whole", 30))
    train(quick_config(pictures, run, max_train_steps=31, train_batch_size=3, **LATEST))
    assert "max_train_steps 6 -> 30" in caplog.text and "train_batch_size 8 -> 3" in caplog.text


def test_conflicts_are_named(run, pictures, tmp_path):
    for data, options, cause in [
        (pictures, {"model": "small"}, "model is small"),
        (pictures, {"prediction_type": "epsilon"}, "prediction_type"),
        (pictures, {"class_conditional": True}, "class_conditional"),
        (pictures, {"resolution": 16}, "other data"),
        (write_pictures(tmp_path / "other", 20), {}, "other data"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(quick_config(data, run, **options, **LATEST))


@pytest.mark.parametrize("name", [WEIGHTS, "training_state.safetensors", "training_state.json", "unet/config.json"])
@pytest.mark.warns("passing over it")
def test_latest_passes_over_a_damaged_checkpoint(name, run, finished_run, pictures):
    content = bytearray((run / "checkpoint-6" / name).read_bytes())
    content[len(content) // 2] ^= 1
    (run / "checkpoint-6" / name).write_bytes(content)
    assert newest_whole(run).name == "checkpoint-3"
    train(quick_config(pictures, run, **LATEST))
    assert_identical(whole_state(run, 6), whole_state(finished_run, 6))


@pytest.mark.warns("passing over it")
def test_a_limit_of_one_survives_damage_and_a_full_disk(finished_run, pictures, tmp_path, monkeypatch):
    def fill_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    config = quick_config(pictures, tmp_path, checkpointing_steps=1, checkpoints_total_limit=1, **LATEST)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        write = run_folder.write_state
        patch.setattr(
            run_folder, "write_state", lambda folder, state: (fill_disk if state["step"] > 3 else write)(folder, state)
        )
        train(config)
    assert [path.name for path in tmp_path.glob("*checkpoint-*")] == ["checkpoint-3"]
    assert load_pipeline(tmp_path).unet.config["_ddpm_hf"]["training"]["steps"] == 3
    train(config)
    (tmp_path / "checkpoint-6" / WEIGHTS).write_bytes(b"")
    train(config)
    assert_identical(whole_state(tmp_path, 6), whole_state(finished_run, 6))


@pytest.mark.warns("passing over it")
def test_damaged_checkpoints_and_newer_formats_are_never_started_over(run, pictures):
    for step in (3, 6):
        (run / f"checkpoint-{step}" / WEIGHTS).unlink()
    with pytest.raises(InputError, match="every checkpoint"):
        train(quick_config(pictures, run, **LATEST))
    (run / "checkpoint-6/training_state.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="upgrade"):
        train(quick_config(pictures, run, **LATEST))


def test_going_back_sets_later_checkpoints_aside(run, pictures):
    train(quick_config(pictures, run, max_train_steps=4, resume_from_checkpoint="checkpoint-3"))
    assert load_pipeline(run).unet.config["_ddpm_hf"]["training"]["steps"] == 4
    assert (run / "set-aside-1-checkpoint-6" / WEIGHTS).exists()


def test_a_bad_step_reaches_nothing_and_many_stop_the_run(pictures, tmp_path, monkeypatch):
    loss, step, bad, now = DenoisingTask.loss, Stepper.step, {4}, []
    monkeypatch.setattr(Stepper, "step", lambda self, *at: now.append(at[0]) or step(self, *at))
    monkeypatch.setattr(
        DenoisingTask, "loss", lambda self, *inputs: loss(self, *inputs) * (torch.nan if now[-1] in bad else 1)
    )
    for steps in (3, 4):
        train(quick_config(pictures, tmp_path, max_train_steps=steps, adam_weight_decay=0.1, **LATEST))
    before, after = whole_state(tmp_path, 3), whole_state(tmp_path, 4)
    assert_identical(after, before | {"bad_streak": torch.tensor(1.0)})
    bad.update(range(1000))
    with pytest.raises(RunError, match="learning_rate"):
        train(quick_config(pictures, tmp_path, max_train_steps=1000, checkpointing_steps=1, **LATEST))
    assert not (tmp_path / "checkpoint-5").exists()


def test_a_diverging_run_fails_and_exports_nothing(pictures, tmp_path, capsys):
    assert "--learning_rate" in refusal(capsys, "train", *quick_flags(pictures, tmp_path, learning_rate=1e30))
    assert not (tmp_path / "model_index.json").exists()


def test_an_occupied_folder_is_refused_and_overwriting_spares_other_files(run, pictures, tmp_path):
    mine = [run / name for name in ("README.md", "notes.txt", "unet/notes.txt", "checkpoint-99/notes.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with pytest.raises(InputError, match="already holds a run"):
        train(quick_config(pictures, run))
    with pytest.raises(InputError, match="does not exist"):
        train(quick_config(tmp_path / "typo", run, overwrite_output_dir=True))
    with run_folder.RunFolder(run), pytest.raises(InputError, match="in use"):
        train(quick_config(pictures, run, overwrite_output_dir=True))
    assert (run / "checkpoint-6").exists()
    train(quick_config(pictures, run, max_train_steps=1, overwrite_output_dir=True))
    assert {path.name for path in run.glob("checkpoint-*")} == {"checkpoint-1", "checkpoint-99"}
    assert all(path.read_text() == "mine" for path in mine) and (run / "model_card.md").exists()


@pytest.mark.slow
def test_sigkill_and_sigterm(pictures, tmp_path):
    options = {
        "max_train_steps": 40,
        "checkpointing_steps": 1,
        "checkpoints_total_limit": 1,
        "num_threads": torch.get_num_threads(),
    }
    flags, log = (
        quick_flags(pictures, tmp_path / "run", logging_steps=1, **options, **LATEST),
        tmp_path / "run/log.jsonl",
    )
    for number, lines, code in ((signal.SIGKILL, 5, -9), (signal.SIGTERM, 15, 143)):
        with subprocess.Popen([sys.executable, SCRIPT, *flags], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= lines):
                time.sleep(0.005)
            process.send_signal(number)
        assert process.returncode == code
    cli("train", *flags)
    train(quick_config(pictures, tmp_path / "whole", max_train_steps=40))
    assert_identical(whole_state(tmp_path / "run", 40), whole_state(tmp_path / "whole", 40))
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == list(range(1, 41))


@pytest.mark.slow
def test_two_processes_resume_exactly_and_do_what_accumulation_does(pictures, tmp_path):
    options = {"mixed_precision": "no", "dropout": 0.1, "optimizer": "adam", "checkpointing_steps": 3}
    two_processes(SCRIPT, *quick_flags(pictures, tmp_path / "whole", **options))
    two_processes(
        SCRIPT,
        *quick_flags(pictures, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-3", **options),
    )
    whole = whole_state(tmp_path / "whole", 6)
    assert_identical(whole_state(tmp_path / "resumed", 6), whole)
    train(quick_config(pictures, tmp_path / "alone", gradient_accumulation_steps=2, **options))
    torch.testing.assert_close(whole_state(tmp_path / "alone", 6), whole, atol=2e-5, rtol=1e-3)


@pytest.mark.slow
def test_unsynchronised_processes_are_refused(pictures, tmp_path):
    done = two_processes(SCRIPT, *quick_flags(pictures, tmp_path / "run"), synchronised=False)
    if done.returncode == 0:  # older Accelerate synchronises them unasked
        assert json.loads((tmp_path / "run/checkpoint-6/training_state.json").read_text())["seen"] == 6 * 8 * 2
    else:
        assert "ACCELERATE_USE_CPU=true" in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("channels", "options"), [(1, {}), (3, {"channels": 1}), (4, {"channels": 4})])
def test_grey_and_alpha_data_resume_as_the_same_data(channels, options, tmp_path):
    data = write_pictures(tmp_path / "data", 4, channels=channels)
    train(quick_config(data, tmp_path / "run", max_train_steps=1, **options))
    assert train(quick_config(data, tmp_path / "run", max_train_steps=2, **LATEST)).steps == 2


def test_a_log_of_the_users_own_is_not_replaced(pictures, tmp_path):
    (tmp_path / "log.jsonl").write_text("mine")
    with pytest.raises(InputError, match="would replace"):
        train(quick_config(pictures, tmp_path))
