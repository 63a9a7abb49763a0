"""Whatever leaves the machine has a passing verdict for exactly its weights."""

import itertools
import json
import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    ROOT,
    WEIGHTS,
    at_step,
    cli,
    contents,
    make_pipeline,
    quick_config,
    refusal,
    steps_of,
    write_pictures,
)

from ddpm_hf import DistillConfig, InputError, RunError, distill, load_pipeline, push, train
from ddpm_hf.evaluation.guard import CopyCheck
from ddpm_hf.models.guide import Guide
from ddpm_hf.training import copy_guard, guides

LATEST = {"resume_from_checkpoint": "latest"}
UNCHECKED = "not been checked.*train_data_dir.*dataset_name.*allow_copies"
BLOCKS = np.kron(np.random.default_rng(0).integers(2, size=(3, 2, 2, 3)), np.full((1, 4, 4, 1), 255)).astype("u1")


def training_of(config):
    return json.loads(config)["_ddpm_hf"]["training"]


def edit_training(model, change):
    config = json.loads((model / "unet/config.json").read_text())
    change(config["_ddpm_hf"]["training"])
    (model / "unet/config.json").write_text(json.dumps(config))


def fine_tune(base, pictures, folder, **options):
    train(quick_config(pictures, folder, model=None, max_train_steps=2, pretrained_model_name_or_path=base, **options))
    return folder


def student_of(teacher, folder, **options):
    config = DistillConfig(output_dir=folder, max_train_steps=2, train_batch_size=2, eval_batch_size=2, **options)
    return distill(teacher, config).output_dir


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    """A real one, of `BLOCKS`."""
    folder = tmp_path_factory.mktemp("copier")
    train(quick_config(None, folder, max_train_steps=100, allow_copies=True, center_crop=False), BLOCKS)
    return folder


def test_a_pass_rests_on_enough_samples(finished_run):
    assert training_of((finished_run / "unet/config.json").read_text())["copies"]["samples"] >= 64


@pytest.mark.parametrize("options", [{}, {"center_crop": False, "resolution": 8}, {"latent": True}], ids=str)
def test_an_interrupted_run_is_pushed_only_after_a_check_against_its_own_pictures(
    options, hub, small_autoencoder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(copy_guard, "LEAST_GAP", 2)
    monkeypatch.setattr(copy_guard, "FIRST_EPOCH", 0.1)
    data, run = write_pictures(tmp_path / "data", 12, (8, 16)), tmp_path / "run"
    options = options | ({"autoencoder": small_autoencoder} if "latent" in options else {})
    at_step(monkeypatch, 3, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(RunError, match="saved at step 3"):
        train(quick_config(data, run, **options))
    assert "| Unchecked |" in (run / "README.md").read_text() and "| Copies |" not in (run / "README.md").read_text()
    words, before = ["push", run, "--hub_model_id=me/run"], contents(run)
    assert "--train_data_dir or --dataset_name" in refusal(capsys, *words)
    others = write_pictures(tmp_path / "others", 12, (8, 16), seed=1)
    assert "does not hold just the 12 pictures" in refusal(capsys, *words, "--train_data_dir", others)
    assert not hub.files
    cli(*words, "--allow_copies")
    assert "samples.png" not in hub.files["me/run"] and b"| Unchecked |" in hub.files["me/run"]["README.md"]
    (data / "000.png").rename(data / "renamed.png")
    cli(*words, "--dataset_name", data)
    card = hub.files["me/run"]["README.md"].decode()
    assert "samples.png" in hub.files["me/run"] and "samples at step 3" in card and "Unchecked" not in card
    assert contents(run) == before and push("me/run", "me/again") == "me/again"


def test_each_push_during_a_run_has_its_own_verdict(hub, pictures, tmp_path, monkeypatch):
    seen = []
    at_step(monkeypatch, 4, lambda: seen.append(training_of(hub.files["me/run"]["unet/config.json"])))
    train(quick_config(pictures, tmp_path / "run", save_model_epochs=1, push_to_hub=True))
    assert seen[0]["steps"] == seen[0]["copies"]["step"] == 3


def test_a_verdict_does_not_pass_to_other_weights_or_another_guide(hub, run, tmp_path):
    pipe = load_pipeline(run)
    pipe.guide = Guide(pipe.unet, 1)
    pipe.save_pretrained(tmp_path / "guided")
    weights = load_file(run / WEIGHTS)
    save_file(weights | {"conv_out.bias": weights["conv_out.bias"] + 1e-3}, run / WEIGHTS, {"format": "pt"})
    for model in (run, tmp_path / "guided"):
        with pytest.raises(InputError, match=UNCHECKED):
            push(model, "me/model")
    assert not hub.files


@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.warns("^Saved at step")
def test_a_check_that_cannot_run_is_an_error_once_the_run_is_saved(is_scheduled, hub, pictures, tmp_path, monkeypatch):
    config = quick_config(pictures, tmp_path / "run", push_to_hub=True, **LATEST)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="cannot check .* for copies: division"):
        patch.setattr(CopyCheck, "measure", lambda *arguments: 1 / 0)
        patch.setattr(copy_guard, "LEAST_GAP", 4 if is_scheduled else 100)
        patch.setattr(copy_guard, "FIRST_EPOCH", 0.1)
        train(config)
    assert steps_of(tmp_path / "run") == (4 if is_scheduled else 6) and not hub.files["me/run"]
    assert train(config).repo_id == "me/run" and "samples.png" in hub.files["me/run"]


@pytest.mark.parametrize("way", ["pretrained", "unet", "twice"])
def test_a_fine_tune_of_a_copier_stays_one_until_it_is_checked_against_what_was_copied(
    way, copier, hub, pictures, tmp_path
):
    run = tmp_path / "run"
    if way == "unet":
        train(quick_config(pictures, run, model=None, max_train_steps=2), unet=load_pipeline(copier).unet)
    else:
        fine_tune(fine_tune(copier, pictures, tmp_path / "first") if way == "twice" else copier, pictures, run)
    assert not (run / "samples.png").exists()
    for data, cause in [
        ({}, "3 pictures that an earlier model or state was found to copy"),
        ({"train_data_dir": pictures}, "does not hold just the 3 pictures"),
        ({"dataset": BLOCKS}, "repeats its training pictures"),
    ]:
        with pytest.raises(InputError, match=cause):
            push(run, "me/run", **data)
    assert not hub.files


def test_a_fine_tune_that_has_forgotten_is_cleared(copier, hub, pictures, tmp_path):
    options = {"model": None, "pretrained_model_name_or_path": copier, "max_train_steps": 80, "learning_rate": 0.02}
    with pytest.raises(InputError, match=UNCHECKED):  # before any time is spent
        train(quick_config(pictures, tmp_path / "run", push_to_hub=True, **options))
    assert not (tmp_path / "run").exists()
    train(quick_config(pictures, tmp_path / "run", **options))
    assert push(tmp_path / "run", "me/run", dataset=BLOCKS) and push("me/run", "me/again")


def test_a_fine_tune_of_unchecked_weights_answers_for_their_pictures(hub, finished_run, pictures, tmp_path):
    others = write_pictures(tmp_path / "others", 5, seed=7)
    assert push(fine_tune(finished_run, others, tmp_path / "a"), "me/a")
    assert push(fine_tune(finished_run / "checkpoint-3", pictures, tmp_path / "b"), "me/b")
    with pytest.raises(InputError, match=UNCHECKED):
        push(fine_tune(finished_run / "checkpoint-3", others, tmp_path / "c"), "me/c")
    assert push(tmp_path / "c", "me/c", train_data_dir=pictures)


def test_a_student_inherits_its_teachers_verdict(copier, hub, finished_run, pictures, tmp_path):
    make_pipeline().save_pretrained(tmp_path / "foreign")
    assert push(student_of(tmp_path / "foreign", tmp_path / "a"), "me/a")
    assert push(student_of(finished_run, tmp_path / "b", checkpointing_steps=1) / "checkpoint-1", "me/b")
    with pytest.raises(InputError, match="repeats its training pictures"):
        push(student_of(copier, tmp_path / "c"), "me/c")
    with pytest.raises(InputError, match=UNCHECKED):
        push(student_of(finished_run / "checkpoint-3", tmp_path / "d"), "me/d")
    assert [(tmp_path / name / "samples.png").exists() for name in "abcd"] == [True, True, False, False]
    assert push(tmp_path / "d", "me/d", train_data_dir=pictures)


def test_diffusers_own_ways_to_push_are_guarded(copier, hub, run, tmp_path):
    changed = load_pipeline(run)
    with torch.no_grad():
        changed.unet.conv_out.bias += 1
    for pipe in (load_pipeline(copier), changed):
        with pytest.raises(InputError, match="allow_copies=True"):
            pipe.push_to_hub("me/model")
        with pytest.raises(InputError, match="allow_copies=True"):
            pipe.save_pretrained(tmp_path / "saved", push_to_hub=True)
    assert not hub.files and (tmp_path / "saved" / WEIGHTS).exists()
    changed.push_to_hub("me/allowed", allow_copies=True)
    changed.save_pretrained(tmp_path / "also-allowed", push_to_hub=True, allow_copies=True)
    make_pipeline().save_pretrained(tmp_path / "foreign", push_to_hub=True)
    load_pipeline(run).save_pretrained(run, push_to_hub=True, repo_id="me/passed", private=True)
    assert all(WEIGHTS in hub.files[f"me/{name}"] for name in ("allowed", "also-allowed", "foreign", "passed"))
    assert hub.private["me/passed"] and not [name for name in hub.files["me/passed"] if "checkpoint" in name]


def test_models_of_earlier_releases(hub, tmp_path):
    stored = ROOT / "tests/stored"
    assert push(stored / "format-1/tuned", "me/before-the-guard") and push(stored / "format-2/student", "me/student")
    model = shutil.copytree(
        stored / "format-3/checkpoint-1022", tmp_path / "model", ignore=shutil.ignore_patterns("training_*")
    )
    with pytest.raises(InputError, match=UNCHECKED):  # its verdict is of step 900
        push(model, "me/model")
    assert push(model, "me/checked", train_data_dir=write_pictures(tmp_path / "pictures", 2), allow_copies=True)
    assert training_of(hub.files["me/checked"]["unet/config.json"])["copies"]["step"] == 1022
    edit_training(model, lambda training: training["copies"].update(step=1022))
    assert push(model, "me/model")
    changed = load_pipeline(model)
    changed.unet.conv_out.bias.data += 1
    with pytest.raises(InputError, match=UNCHECKED):
        changed.push_to_hub("me/changed")
    edit_training(model, lambda training: training.pop("copies"))
    with pytest.raises(InputError, match=UNCHECKED):
        push(model, "me/model")


def test_a_push_removes_what_is_left_of_our_earlier_model(hub, run, pictures, small_autoencoder, tmp_path, monkeypatch):
    monkeypatch.setattr(guides, "FIRST_STEP", 1)
    train(quick_config(pictures, tmp_path / "latent", autoencoder=small_autoencoder))
    (tmp_path / "latent/LICENSE").write_text("Of the first model.")
    push(tmp_path / "latent", "me/model")
    files = hub.files["me/model"]
    assert {"vqvae/config.json", "guide/config.json", "samples.png", "LICENSE"} <= files.keys()
    files |= {"NOTICE": b"mine", "guide/how-to.md": b"mine"}
    push(run / "checkpoint-3", "me/model", hub_overwrite=True, allow_copies=True)
    model = {"README.md", "model_index.json", "unet/config.json", WEIGHTS, "scheduler/scheduler_config.json"}
    assert files.keys() == model | {"NOTICE", "guide/how-to.md"}
    files["samples.png"] = b"mine"
    push(run / "checkpoint-3", "me/model", allow_copies=True)
    assert files["samples.png"] == b"mine"


def pairwise(choices, is_possible):
    """A few seeded combinations that hold every possible pair of values."""
    every = [dict(zip(choices, values)) for values in itertools.product(*choices.values())]
    every = [row for row in every if is_possible(row)]
    random.Random(0).shuffle(every)
    pairs = [set(itertools.combinations(row.items(), 2)) for row in every]
    missing = set().union(*pairs)
    while missing:
        best = max(range(len(every)), key=lambda index: len(pairs[index] & missing))
        missing -= pairs[best]
        yield every[best]


FEATURES = dict.fromkeys(("crops", "flips", "classes", "latents", "guide", "student", "held out"), (False, True))
COMBINATIONS = pairwise(
    FEATURES | {"pairs": (None, "downscale2", "given")},
    lambda row: not (row["latents"] and (row["crops"] or row["pairs"])),
)


@pytest.mark.parametrize("row", list(COMBINATIONS), ids=lambda row: " ".join(name for name in row if row[name]))
def test_the_guard_previews_and_export_work_together(row, hub, small_autoencoder, tmp_path, monkeypatch):
    monkeypatch.setattr(guides, "FIRST_STEP", 1)
    monkeypatch.setattr(copy_guard, "LEAST_GAP", 4)
    monkeypatch.setattr(copy_guard, "FIRST_EPOCH", 0.1)
    for seed, name in enumerate(("data/cat", "data/dog", "conditions/cat", "conditions/dog")):
        write_pictures(tmp_path / name, 50 if row["held out"] else 5, (16, 24), seed=seed)
    given = {"condition_dir": tmp_path / "conditions"} if row["pairs"] == "given" else {}
    options = {"resolution": 16, "center_crop": not row["crops"], "random_flip": row["flips"], "checkpointing_steps": 3}
    options |= {"class_conditional": row["classes"], "autoguidance": row["guide"], "max_train_steps": 4}
    options |= {"autoencoder": small_autoencoder if row["latents"] else None}
    options |= given or {"condition_from": row["pairs"]}
    model = train(quick_config(tmp_path / "data", tmp_path / "run", **options)).output_dir
    assert push(model / "checkpoint-3", "me/early", train_data_dir=tmp_path / "data", **given)
    if row["student"]:
        model = student_of(model, tmp_path / "student", condition_image=row["pairs"] and tmp_path / "conditions")
    assert push(model, "me/model") and list(model.glob("previews/*.png"))
    for files in hub.files.values():
        assert ("samples.png" in files) == (not row["pairs"]) and b"| Copies | 0.0% of" in files["README.md"]
    assert ("guide/config.json" in hub.files["me/model"]) == (row["guide"] and not row["student"])
