"""The scripts that people copy, and the notebook, in a real kernel."""

import json
import re
import runpy
import sys
import time

import diffusers
import pytest
from jupyter_client.manager import start_new_kernel
from loopback_hub import TOKEN
from support import ROOT, assert_identical, python, quick_flags, steps_of, whole_state, write_pictures

from ddpm_hf import load_pipeline

EXAMPLES = ROOT / "examples"


def run_script(path, words, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path), *map(str, words)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(path), run_name="__main__")
    assert stop.value.code == 0


def test_the_script_trains_as_the_command_does(pictures, finished_run, tmp_path, monkeypatch):
    run_script(EXAMPLES / "train.py", quick_flags(pictures, tmp_path), monkeypatch)
    assert_identical(whole_state(tmp_path, 6), whole_state(finished_run, 6))


def test_a_copy_with_every_part_replaced_as_its_comments_say_trains_and_resumes(pictures, tmp_path, monkeypatch):
    text = (EXAMPLES / "train.py").read_text()
    scheduler = re.search(r"Yours: (pipeline.scheduler = .*)", text)[1]
    edits = {
        "unet=None": 'unet=ddpm_hf.create_unet("tiny", 8, layers_per_block=2)',
        "dataset=None": f"dataset=my_dataset({str(pictures)!r})",
        "load_model(run, start, data)\n": f"load_model(run, start, data)\n        {scheduler}\n",
        "loss=None, callbacks=None": "loss=my_loss, callbacks=[MyCallback()]",
    }
    for old, new in edits.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (tmp_path / "mine.py").write_text(text)
    for steps in (2, 4):
        flags = [f"--output_dir={tmp_path}/run", f"--max_train_steps={steps}", "--resume_from_checkpoint=latest"]
        run_script(tmp_path / "mine.py", [*flags, "--class_conditional"], monkeypatch)
    pipe = load_pipeline(tmp_path / "run")
    assert (pipe.scheduler.config.beta_end, pipe.unet.config.layers_per_block) == (0.012, 2)
    assert pipe.class_names == ["cat", "dog"] and pipe.info.history.steps == 4


@pytest.mark.slow
def test_the_minimal_loop_saves_a_stock_pipeline_and_replaces_nothing(pictures, tmp_path):
    words = [EXAMPLES / "train_minimal.py", pictures, "--resolution=8", "--max_train_steps=5"]
    python(*words, cwd=tmp_path)
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "ddpm-minimal")
    assert pipe.unet.conv_out.weight.abs().max() > 1e-4 and pipe(num_inference_steps=2).images[0].size == (8, 8)
    assert "not empty" in python(*words, cwd=tmp_path, check=False).stderr


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=str(folder))

    def run(self, code, interrupt_at=None):
        """Return the kinds and contents of a cell's messages."""
        messages = []

        def receive(message):
            messages.append((message["msg_type"], message["content"]))
            if interrupt_at and interrupt_at in message["content"].get("text", ""):
                time.sleep(0.5)
                self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=receive, timeout=200)
        assert interrupt_at or "error" not in dict(messages), dict(messages)["error"]["traceback"]
        return messages


@pytest.fixture
def kernel(hub, tmp_path, monkeypatch):
    for name, value in (hub.env | {"HF_TOKEN": TOKEN}).items():
        monkeypatch.setenv(name, value)
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_the_notebook_runs_through_an_interruption_to_a_pushed_model(kernel, hub, small_dino, tmp_path):
    cells = [cell for cell in json.loads((EXAMPLES / "train.ipynb").read_text())["cells"] if "outputs" in cell]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    names, train, sample, score, push = ("".join(cell["source"]) for cell in cells)
    write_pictures(tmp_path / "photos", 20)
    kernel.run(names.replace("you/", "me/"))

    error = dict(kernel.run(train, interrupt_at="Disk:"))["error"]
    (line,) = error["traceback"]
    stopped = int(re.search(r"stopped and saved at step (\d+)", line)[1])
    assert (tmp_path / f"my-model/checkpoint-{stopped}").exists()

    messages = kernel.run(
        train.replace("max_train_minutes=MINUTES", f"max_train_steps={stopped + 4}, save_images_epochs=2")
    )
    said = "".join(content["text"] for kind, content in messages if kind == "stream")
    assert said.count("Resuming from") == 1 and "not copying" in said and steps_of(tmp_path / "my-model") == stopped + 4
    previews = [(kind, content["transient"]) for kind, content in messages if "image/png" in content.get("data", {})]
    assert [kind for kind, _ in previews[:2]] == ["display_data", "update_display_data"]
    assert previews[0][1] == previews[-1][1]
    assert f"<td>{stopped + 4}</td>" in dict(messages)["execute_result"]["data"]["text/html"]

    assert "image/png" in dict(kernel.run(sample))["execute_result"]["data"]
    scores = kernel.run(score.replace("FOLDER", f"FOLDER, dinov2_model={small_dino!r}"))
    assert "<td>fd_dinov2</td>" in dict(scores)["execute_result"]["data"]["text/html"]
    kernel.run(push)
    assert diffusers.DiffusionPipeline.from_pretrained("me/my-model").unet.config.sample_size == 8
