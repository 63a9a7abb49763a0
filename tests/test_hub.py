import re
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from loopback_hub import TOKEN
from PIL import Image
from support import WEIGHTS, cli, make_pipeline, python, quick_config, quick_flags, refusal, seeded, write_pictures

from ddpm_hf import train
from ddpm_hf.hub.card import SavedModel, render_card

PUBLISHED = {
    "README.md",
    "samples.png",
    "model_index.json",
    "unet/config.json",
    WEIGHTS,
    "scheduler/scheduler_config.json",
}
WITHOUT_US = """
import logging, sys, warnings
sys.modules["ddpm_hf"] = None
from diffusers import DDPMPipeline, DiffusionPipeline
class Strict(logging.Handler):
    def emit(self, record):
        raise SystemExit(record.getMessage())
logging.getLogger("diffusers").addHandler(Strict(logging.WARNING))
"""


def snippet_of(card):
    return re.search(r"```python\n(.*?)```", card, re.S)[1]


@pytest.mark.slow
def test_a_pushed_model_opens_in_stock_diffusers_from_a_repo_id_and_a_folder(hub, pictures, tmp_path):
    options = {"push_to_hub": True, "hub_private_repo": True, "hub_token": TOKEN, "ddpm_num_steps": 40, "tune": True}
    assert cli("train", *quick_flags(pictures, tmp_path / "pets", **options))["repo_id"] == "me/pets"
    files = hub.files["me/pets"]
    assert (
        set(files) == PUBLISHED
        and hub.private["me/pets"]
        and b"fast_sampler" in files["scheduler/scheduler_config.json"]
    )
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "pets").rglob("*") if path.is_file())
    snippet = snippet_of(files["README.md"].decode())
    local = "".join(snippet.replace("me/pets", folder) for folder in ("pets", "pets/checkpoint-6"))
    python("-c", WITHOUT_US + snippet + local, env=hub.env, cwd=tmp_path)
    assert (tmp_path / "sample.png").exists()


def test_push_takes_a_checkpoint_and_keeps_an_edited_card(hub, finished_run, pictures, tmp_path):
    cli("push", finished_run / "checkpoint-3", "--hub_model_id", "org/early", "--train_data_dir", pictures)
    assert (
        set(hub.files["org/early"]) == PUBLISHED and b"| Steps | 3 at batch 8 |" in hub.files["org/early"]["README.md"]
    )
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "README.md").write_text((run / "README.md").read_text() + "\nMy own words.\n")
    (run / "unet/secret.txt").write_text("private")
    cli("push", run, "--hub_model_id", "org/late")
    files = hub.files["org/late"]
    assert set(files) == PUBLISHED and files[WEIGHTS] == (run / WEIGHTS).read_bytes()
    assert b"My own words." in files["README.md"] and b'from_pretrained("org/late")' in files["README.md"]


def test_credentials_are_checked_before_training(hub, pictures, tmp_path, capsys, monkeypatch):
    flags = quick_flags(pictures, tmp_path / "run", push_to_hub=True)
    assert "Invalid credentials" in refusal(capsys, "train", *flags, "--hub_token", "hf_wrong")
    hub.files["me/run"], hub.private["me/run"] = {}, False
    assert "is public" in refusal(capsys, "train", *flags, "--hub_private_repo")
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a Hub token" in refusal(capsys, "train", *flags)
    assert not list((tmp_path / "run").glob("checkpoint-*"))


def test_a_failed_push_keeps_the_model_and_says_how_to_retry(hub, pictures, tmp_path, capsys):
    hub.refuses_commits = True
    message = refusal(
        capsys, "train", *quick_flags(pictures, tmp_path / "run", push_to_hub=True, hub_private_repo=True)
    )
    hub.refuses_commits = False
    retry = re.search(r"`ddpm-hf (.*?)`", message)[1].split()
    assert (
        "--hub_private_repo" in retry and cli(*retry) == {"repo_id": "me/run"} and set(hub.files["me/run"]) == PUBLISHED
    )


@pytest.mark.parametrize(
    "options", [{"classes": ["cat", "dog"]}, {"classes": ["1", "2"]}, {"prediction_type": "mu"}], ids=str
)
def test_the_card_of_a_model_that_stock_cannot_sample_says_so_and_works(options, tmp_path, monkeypatch):
    pipe = make_pipeline(**options)
    pipe.save_pretrained(tmp_path)
    card = str(render_card(SavedModel.read(tmp_path)))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(snippet_of(card), scope := {})
    if "classes" in options:
        pipe.scheduler = scope["pipe"].scheduler
        expected = pipe(1, seeded(), 20, class_labels=options["classes"][0], precision="fp32").images[0]
        assert "ddpm_hf" not in snippet_of(card)
        assert np.abs(np.asarray(Image.open("sample.png"), int) - expected).max() <= 1
    assert "cannot sample it" in card and (tmp_path / "sample.png").exists()


@pytest.mark.parametrize("options", [{}, {"variance_type": "learned_range"}, {"beta_schedule": "sigmoid"}], ids=str)
def test_the_cards_snippet_gives_a_finished_picture_in_twenty_stock_steps(options, tmp_path, monkeypatch):
    pipe = make_pipeline(num_train_timesteps=100, beta_end=0.2, **options)
    pipe.unet.conv_out.weight.data *= 0.2  # smooth, as a trained network is
    pipe.save_pretrained(tmp_path)
    snippet = snippet_of(str(render_card(SavedModel.read(tmp_path))))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(snippet, {})
    is_solved = "beta_schedule" not in options
    expected = pipe(1, seeded(), 100, sampler="fast" if is_solved else "ddpm", precision="fp32").images[0]
    assert np.abs(np.asarray(Image.open("sample.png"), int) - expected).mean() < 3
    assert ("20)" in snippet) == is_solved and "ddpm_hf" not in snippet


def test_users_text_stays_text(tmp_path):
    name = "<img src=x> | {{ 7*7 }} [a](b) ```"
    write_pictures(tmp_path / name / name, 2)
    write_pictures(tmp_path / name / "plain", 2)
    options = {"class_conditional": True, "data_credit": "a\n---\n# b", "license": "x: y\n---\nz", "max_train_steps": 1}
    train(quick_config(tmp_path / name, tmp_path / "run", **options))
    card = ModelCard.load(tmp_path / "run/README.md")
    assert card.data.license == "x: y --- z" and card.data.library_name == "diffusers"
    assert card.text.count("```") == 2 and not re.search(r"<img|\[a\]\(b\)|49 |\n# b", card.text)
