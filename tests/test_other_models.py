"""Other people's models are run as they were trained, or refused by name."""

import json

import diffusers
import pytest
import torch
from diffusers import AutoencoderKL
from support import cli, quick_config, refusal

from ddpm_hf import DDPMPipeline, InputError, SampleConfig, create_unet, sample, train
from ddpm_hf.models.autoencoder import load_autoencoder


def save(folder, scheduler, **parts):
    parts = {"unet": create_unet("tiny", 8, block_out_channels=(8, 8)), "scheduler": scheduler} | parts
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    index = {name: ["diffusers", type(part).__name__] for name, part in parts.items()}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "DDPMPipeline"} | index))
    return folder


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("FlowMatchEulerDiscreteScheduler", {}),
        ("EDMEulerScheduler", {}),
        ("EDMDPMSolverMultistepScheduler", {}),
        ("ScoreSdeVeScheduler", {}),
        ("CMStochasticIterativeScheduler", {}),
        ("UniPCMultistepScheduler", {"use_flow_sigmas": True}),
    ],
)
def test_another_process_is_refused(kind, settings, pipe, pictures, tmp_path, capsys):
    scheduler = getattr(diffusers, kind)(**settings)
    model = save(tmp_path / "model", scheduler)
    for words in (
        ["sample", model],
        ["sample", model / "unet"],
        ["train", pictures, "--pretrained_model_name_or_path", model],
    ):
        assert kind in refusal(capsys, *words, f"--output_dir={tmp_path}/out")
    with pytest.raises(InputError, match=kind):
        sample(DDPMPipeline(pipe.unet, scheduler), SampleConfig(output_dir=tmp_path / "out"))


@pytest.mark.parametrize(
    "kind", ["DDIMScheduler", "PNDMScheduler", "EulerDiscreteScheduler", "UniPCMultistepScheduler"]
)
def test_a_ddpm_under_another_solver_is_taken(kind, tmp_path):
    model = save(tmp_path / "model", getattr(diffusers, kind)())
    assert (
        cli("sample", model, "--num_images=1", "--num_inference_steps=2", f"--output_dir={tmp_path}/out")["count"] == 1
    )


def test_a_part_that_we_would_not_run_is_refused_and_serves_as_an_autoencoder(small_autoencoder, hub, tmp_path, capsys):
    vae = AutoencoderKL.from_pretrained(small_autoencoder)
    model = save(tmp_path / "model", diffusers.DDPMScheduler(), vae=vae)
    from huggingface_hub import create_repo, upload_folder

    upload_folder(repo_id=create_repo("me/with-vae").repo_id, folder_path=model)
    for name in (model, "me/with-vae"):
        assert "would not run, vae" in refusal(capsys, "sample", name, f"--output_dir={tmp_path}/out")
        torch.testing.assert_close(load_autoencoder(name, None, False).state_dict(), vae.state_dict())


def test_an_autoencoder_may_have_only_an_fp16_variant(small_autoencoder, pictures, tmp_path):
    AutoencoderKL.from_pretrained(small_autoencoder).half().save_pretrained(tmp_path / "vae", variant="fp16")
    result = train(quick_config(pictures, tmp_path / "run", autoencoder=tmp_path / "vae", max_train_steps=1))
    assert result.pipeline.vqvae.dtype == torch.float32
