"""A resumed run is the same run, its folder is one model, and every way out saves."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import fields

import pytest
import torch
from diffusers import DiffusionPipeline
from support import ROOT, assert_identical, at_step, cli, contents, quick_config, quick_flags, steps_of, whole_state

from ddpm_hf import DDPMPipeline, InputError, TrainConfig, load_pipeline, train
from ddpm_hf.config.resolving import stored_settings, with_checkpoint
from ddpm_hf.runs.checkpoints import read_state
from ddpm_hf.runs.run_folder import LogFile
from ddpm_hf.runtime.exits import Interrupted
from ddpm_hf.training.denoising import DenoisingTask
from ddpm_hf.training.trainer import Trainer

LATEST = {"resume_from_checkpoint": "latest"}


def fail(*arguments, **options):
    raise OSError("it broke")


def test_flags_that_are_left_out_keep_the_runs_values(pictures, tmp_path):
    options = {"seed": 3, "use_ema": False, "adam_weight_decay": 0.1, "gradient_accumulation_steps": 2}
    options |= {"class_conditional": True, "label_dropout": 0.5, "center_crop": False, "mixed_precision": "no"}
    options |= {"recipe": "paper", "checkpointing_steps": 1, "license": "mit", "hub_private_repo": True}
    train(quick_config(pictures, tmp_path / "whole", **options))
    train(quick_config(pictures, tmp_path / "run", max_train_steps=4, **options))
    cli("train", pictures, "--output_dir", tmp_path / "run", "--max_train_steps=6", "--resume_from_checkpoint=latest")
    assert_identical(whole_state(tmp_path / "run", 6), whole_state(tmp_path / "whole", 6))
    settings = [read_state(tmp_path / name / "checkpoint-6")["settings"] for name in ("run", "whole")]
    assert settings[0] == settings[1] and len(list(tmp_path.glob("run/checkpoint-*"))) == 6


def test_every_flag_is_recorded_or_is_known_not_to_be():
    places = {"train_data_dir", "dataset_name", "cache_dir", "output_dir", "hub_token", "device", "condition_dir"}
    actions = {"overwrite_output_dir", "resume_from_checkpoint", "push_to_hub", "hub_overwrite", "allow_pickle"}
    in_the_model = {"resolution", "channels", "model", "model_config_name_or_path", "pretrained_model_name_or_path"}
    in_the_model |= {
        "latent",
        "autoencoder",
        "dinov2_model",
        "dropout",
        "prediction_type",
        "variance_type",
        "ddpm_num_steps",
        "ddpm_beta_schedule",
    }
    recorded = stored_settings(TrainConfig()).keys()
    assert {spec.name for spec in fields(TrainConfig)} - recorded == places | actions | in_the_model | {"num_epochs"}
    assert all(spec.default is None for spec in fields(TrainConfig) if spec.name in recorded)


@pytest.mark.parametrize(("before", "now", "batch", "passes"), [(1, 4, 32, 1), (4, 1, 32, 4), (2, 2, 64, 1)])
def test_other_processes_share_the_same_batch(before, now, batch, passes):
    earlier = {
        "recipe": "paper",
        "train_batch_size": 128 // before,
        "gradient_accumulation_steps": 1,
        "processes": before,
    }
    config = with_checkpoint(TrainConfig(train_data_dir="photos"), earlier, now)
    assert (config.train_batch_size, config.gradient_accumulation_steps) == (batch, passes)
    with pytest.raises(InputError, match="shared evenly"):
        with_checkpoint(TrainConfig(train_data_dir="photos"), earlier, 3)


def test_a_finished_run_says_so_and_changes_nothing(run, pictures):
    cli("tune", run, "--output_dir", run, "--overwrite_output_dir", "--step_counts=4", "--num_images=8")
    cli("evaluate", run, pictures, "--metrics=bpd", "--num_images=1", "--write_card")
    before = contents(run)
    report = cli("train", *quick_flags(pictures, run, learning_rate=0.5, **LATEST))
    assert report["already_finished"] and report["steps"] == 6 and contents(run) == before


@pytest.mark.full_width
def test_a_run_that_was_killed_before_its_export_makes_it_with_the_settings_that_trained(
    pictures, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Trainer, "export", fail)
        train(quick_config(pictures, tmp_path))
    assert not train(quick_config(pictures, tmp_path, learning_rate=0.5, **LATEST)).already_finished
    card = (tmp_path / "README.md").read_text()
    assert "muon at 0.004" in card and "(samples.png)" in card and (tmp_path / "samples.png").exists()


@pytest.mark.parametrize("start", [None, "checkpoint-3"])
def test_a_stopped_run_is_the_same_model_to_everyone(start, run, pictures, tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` has it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    folder = run if start else tmp_path / "new"
    at_step(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.SIGHUP))
    with pytest.raises(Interrupted, match="saved at step 4"):
        train(quick_config(pictures, folder, resume_from_checkpoint=start))
    expected = whole_state(folder, 4)["conv_out.weight"]
    for pipe in (DiffusionPipeline.from_pretrained(folder), load_pipeline(folder, device="cpu")):
        assert torch.equal(pipe.unet.conv_out.weight, expected)
    assert "| Steps | 4 at" in (folder / "README.md").read_text() and not (folder / "samples.png").exists()


def test_a_renamed_class_is_named(pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    train(quick_config(data, tmp_path / "run", class_conditional=True, max_train_steps=1))
    (data / "cat").rename(data / "catkin")
    with pytest.raises(InputError, match="'cat' is now named 'catkin'"):
        train(quick_config(data, tmp_path / "run", **LATEST))


@pytest.mark.warns("^Saved at step")
def test_an_error_in_a_step_saves_the_steps_before_it(finished_run, pictures, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="it broke"):
        at_step(patch, 5, fail)
        train(quick_config(pictures, tmp_path))
    assert steps_of(tmp_path) == 4
    train(quick_config(pictures, tmp_path, **LATEST))
    assert_identical(whole_state(tmp_path, 6), whole_state(finished_run, 6))


@pytest.mark.parametrize(("owner", "name"), [(DenoisingTask, "preview"), (LogFile, "append"), (DDPMPipeline, "tune")])
@pytest.mark.warns("it broke")
def test_logs_previews_and_tuning_neither_end_a_run_nor_skip_its_push(
    owner, name, hub, pictures, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(owner, name, fail)
    result = train(quick_config(pictures, tmp_path / "run", save_images_epochs=1, tune=True, push_to_hub=True))
    assert result.steps == 6 and b"| Steps | 6 at" in hub.files["me/run"]["README.md"] and "it broke" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("output", ["closed pipe", "full disk"])
def test_a_run_saves_when_its_output_cannot_be_written(output, pictures, tmp_path):
    flags, log = quick_flags(pictures, tmp_path, max_train_steps=10**6, logging_steps=1), tmp_path / "log.jsonl"
    with open("/dev/full", "w") as full:
        target = full if output == "full disk" else subprocess.PIPE
        with subprocess.Popen(
            [sys.executable, ROOT / "examples/train.py", *flags], stdout=target, stderr=subprocess.STDOUT
        ) as process:
            while process.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.01)
            if process.stdout:
                process.stdout.close()
            time.sleep(1.2)  # until the progress bar has drawn itself again
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and steps_of(tmp_path) == json.loads(log.read_text().splitlines()[-1])["step"]
