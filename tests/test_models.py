"""Models and network configs as people really have them."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import WEIGHTS, cli, contents, python, quick_config, quick_flags, refusal

from ddpm_hf import DDPMPipeline, InputError, load_pipeline, train

NETWORK = {
    "block_out_channels": [32, 32],
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
    "norm_num_groups": 8,
    "layers_per_block": 1,
}


@pytest.mark.parametrize("where", ["folder", "hub"])
@pytest.mark.parametrize("form", ["fp16", "bin", "flat bin"])
def test_other_forms_of_the_weights(form, where, hub, pipe, tmp_path):
    pipe.unet.half().float()
    stock = diffusers.DDPMPipeline(pipe.unet, diffusers.DDPMScheduler.from_config(pipe.scheduler.config))
    stock.save_pretrained(tmp_path / "model", variant="fp16" if form == "fp16" else None)
    if form != "fp16":
        torch.save(load_file(tmp_path / "model" / WEIGHTS), (tmp_path / "model" / WEIGHTS).with_suffix(".bin"))
        (tmp_path / "model" / WEIGHTS).unlink()
    if form == "flat bin":  # as in the google/ddpm-* repositories
        for part in ("unet", "scheduler"):
            shutil.copytree(tmp_path / "model" / part, tmp_path / "model", dirs_exist_ok=True)
            shutil.rmtree(tmp_path / "model" / part)
    hub.files["them/model"], hub.private["them/model"] = contents(tmp_path / "model"), False
    model = tmp_path / "model" if where == "folder" else "them/model"
    if form != "fp16":
        with pytest.raises(InputError, match="allow_pickle"):
            load_pipeline(model, tmp_path / "cache")
    loaded = load_pipeline(model, tmp_path / "cache", "cpu", allow_pickle=form != "fp16")
    torch.testing.assert_close(loaded.unet.state_dict(), pipe.unet.state_dict(), rtol=0, atol=0)


def test_the_pickle_flag_runs_no_code(pipe, tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    pipe.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / WEIGHTS).unlink()
    torch.save({"weight": Payload()}, (tmp_path / "model" / WEIGHTS).with_suffix(".bin"))
    refusal(capsys, "sample", tmp_path / "model", "--allow_pickle", "--output_dir", tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.warns("has no scheduler")
def test_a_checkpoint_of_the_example_script(pipe, pictures, tmp_path, caplog):
    checkpoint = tmp_path / "theirs/checkpoint-500"
    diffusers.EMAModel(
        pipe.unet.parameters(), model_cls=type(pipe.unet), model_config=pipe.unet.config
    ).save_pretrained(checkpoint / "unet_ema")
    assert len(load_pipeline(checkpoint / "unet_ema").scheduler) == 1000 and "default is assumed" in caplog.text
    pipe.scheduler.save_pretrained(tmp_path / "theirs/scheduler")
    loaded = load_pipeline(checkpoint, device="cpu")
    assert len(loaded.scheduler) == 50 and torch.equal(loaded.unet.conv_in.weight, pipe.unet.conv_in.weight)
    train(
        quick_config(
            pictures, tmp_path / "run", model=None, max_train_steps=1, pretrained_model_name_or_path=checkpoint
        )
    )
    assert "decay" not in json.loads((tmp_path / "run/unet/config.json").read_text())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"norm_num_groups": 12}, "does not divide"),
        ({"block_out_channels": [32, 32, 32]}, "3 levels"),
        ({"in_channels": 2}, "needs 2 channels"),
        ({"in_channels": 6}, "needs 6 channels"),
        ({"class_embed_type": "timestep"}, "class_embed_type"),
        ({"time_embedding_type": "fourier"}, "fourier"),
        ({"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel"),
        ({"_class_name": "DDPMPipeline"}, "unet/config.json"),
        ({"block_out_chanels": [8]}, "block_out_chanels"),
        ({"down_block_types": ["CrossAttnDownBlock2D"] * 2}, "working UNet2DModel"),
        ({"layers_per_block": "two"}, "working UNet2DModel"),
    ],
    ids=str,
)
def test_a_config_that_cannot_work_gets_one_line(change, cause, pictures, tmp_path, capsys):
    (tmp_path / "net.json").write_text(json.dumps(NETWORK | change))
    flags = quick_flags(pictures, tmp_path / "run", model=None, model_config_name_or_path=tmp_path / "net.json")
    assert cause in refusal(capsys, "train", *flags)


@pytest.mark.parametrize("change", [{}, {"time_embedding_type": "learned"}], ids=str)
def test_a_hand_written_config_trains_and_resumes(change, pictures, tmp_path):
    (tmp_path / "net.json").write_text(json.dumps(NETWORK | change))
    options = {"model": None, "model_config_name_or_path": tmp_path / "net.json", "resume_from_checkpoint": "latest"}
    for steps in (1, 2):
        assert train(quick_config(pictures, tmp_path / "run", max_train_steps=steps, **options)).steps == steps
    assert (tmp_path / "run/samples.png").exists()


def test_a_damaged_model_gets_one_line(pipe, tmp_path, capsys):
    def without_a_tensor(path):
        save_file({name: value.clone() for name, value in load_file(path).items() if name != "conv_in.bias"}, path)

    pipe.save_pretrained(tmp_path / "whole")
    for number, (name, damage, cause) in enumerate(
        [
            (WEIGHTS, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
            (WEIGHTS, lambda path: path.write_bytes(path.read_bytes()[:5000]), "cannot load"),
            (WEIGHTS, without_a_tensor, "conv_in.bias"),
            (WEIGHTS, lambda path: path.unlink(), "no weights file"),
            ("unet/config.json", lambda path: path.write_text("{"), "config.json"),
            ("model_index.json", lambda path: path.write_text("[]"), "cannot load"),
            ("scheduler", shutil.rmtree, "scheduler_config.json"),
        ]
    ):
        model = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        damage(model / name)
        assert cause in refusal(capsys, "sample", model, "--output_dir", tmp_path / "out")


def test_running_out_of_memory_gets_one_line(finished_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(DDPMPipeline, "__call__", lambda *arguments, **options: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in refusal(capsys, "sample", finished_run, "--output_dir", tmp_path)


@pytest.mark.slow
def test_help_and_class_names_suit_any_console(tmp_path, pictures):
    shutil.copytree(pictures / "cat", tmp_path / "馬")
    shutil.copytree(pictures / "dog", tmp_path / "dog")
    assert "\\u" not in python("-m", "ddpm_hf", "train", "--help", env={"PYTHONIOENCODING": "cp1252"}).stdout
    assert "\\u99ac (10)" in python("-m", "ddpm_hf", "inspect", tmp_path, env={"PYTHONIOENCODING": "cp1252"}).stdout
    assert "馬" in cli("inspect", tmp_path)["classes"]
