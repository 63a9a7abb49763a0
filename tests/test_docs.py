import pkgutil
import re
import runpy
import shlex
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, cli, write_pictures

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.pretrained
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(page, pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "photos", 4, (32, 32))
    for name in ("my-model", "flowers", "student"):
        pipe.save_pretrained(name)
    exec("\n".join(blocks(page, "python")), {})


def commands_of(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    lines = [re.sub(r"^accelerate launch.*-m ddpm_hf", "ddpm-hf", line) for line in lines]
    lines = [re.sub(r"^accelerate launch.*examples/train.py", "ddpm-hf train", line) for line in lines]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ddpm-hf ")]


def shortened(words):
    """The same command on a small scale. Of a flag that is given twice, the last counts."""
    run = ["--max_train_steps=1", "--train_batch_size=2", "--eval_batch_size=1"]
    network = [] if "--pretrained_model_name_or_path" in words else ["--model=tiny"]
    more = {
        "train": [*run, *network, "--resolution=8", "--ddpm_num_inference_steps=1"],
        "demo": run[:1],
        "inspect": ["--resolution=8"],
        "distill": run,
        "sample": ["--num_images=2", "--num_inference_steps=3"],
        "evaluate": ["--num_images=4", "--num_inference_steps=3", "--dinov2_model=dino"],
        "tune": ["--step_counts=4", "--num_images=4"],
    }
    # Inception's weights are not at hand.
    return [word.replace("you/", "me/").replace("fid,is", "fd_dinov2") for word in words] + more.get(words[0], [])


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_commands_run(page, finished_run, pictures, small_dino, small_autoencoder, hub, tmp_path, monkeypatch):
    """In order, with small stand-ins for all that the page names and does not make."""
    commands = commands_of(page)
    made = {words[words.index("--output_dir") + 1] for words in commands if "--output_dir" in words}
    stand_ins = dict.fromkeys(["photos", "flower_photos", "horses", "animals", "sketches", "small-photos"], pictures)
    stand_ins |= dict.fromkeys(["uoft-cs/cifar10", "celeba-hq", "lsun-bedroom"], pictures)
    stand_ins |= dict.fromkeys(["my-model", "cifar", "google/ddpm-cifar10-32"], finished_run)
    stand_ins |= {"dino": small_dino, "stabilityai/sd-vae-ft-mse": small_autoencoder}
    for name, folder in stand_ins.items():
        if name not in made:
            shutil.copytree(folder, tmp_path / name)
    shutil.copytree(small_dino, tmp_path / "facebook/dinov2-small")
    monkeypatch.chdir(tmp_path)
    np.save("fields.npy", np.random.default_rng(0).random((8, 8, 8, 5)))
    Image.new("RGB", (8, 8), "red").save("photo.jpg")
    Image.new("L", (8, 8), "white").save("mask.png")
    for words in commands:
        assert cli(*shortened(words))


@each_page
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / target if target else page).exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading


def test_each_equation_names_real_code():
    names = re.findall(r"`(\w+\.[\w.]+)`", (ROOT / "docs/equations.md").read_text().partition("|---|")[2])
    assert len(names) > 15 and all(pkgutil.resolve_name(f"ddpm_hf.{name}") for name in names)


@pytest.mark.pretrained
@pytest.mark.parametrize(("script", "result"), [("sample.py", "samples.png"), ("inpaint.py", "inpainted.png")])
def test_examples_run(script, result, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, str(pictures / "cat/000.png")])
    monkeypatch.setattr("ddpm_hf.DDPMPipeline.step_count", lambda pipe, asked: 2)
    runpy.run_path(str(ROOT / "examples" / script))
    assert Image.open(result).width == 266
