"""What earlier releases saved. `stored/format-1` is a run of commit 9112b72: its third step, and its tuned end."""

import shutil

import torch
from safetensors.torch import load_file
from support import ROOT, WEIGHTS, quick_config, seeded, write_pictures

from ddpm_hf import load_pipeline, train

STORED = ROOT / "tests/stored/format-1"


def test_a_stored_checkpoint_resumes_to_the_same_end(tmp_path):
    run = shutil.copytree(STORED / "checkpoint-3", tmp_path / "run/checkpoint-3").parent
    pictures = write_pictures(tmp_path / "pictures", 8)
    train(quick_config(pictures, run, model=None, mixed_precision="no", resume_from_checkpoint="latest"))
    torch.testing.assert_close(load_file(run / WEIGHTS), load_file(STORED / "tuned" / WEIGHTS), rtol=0, atol=2e-4)


def test_a_stored_fit_is_still_used():
    samples = load_pipeline(STORED / "tuned")(2, seeded(), 4, "pt", precision="fp32").images
    torch.testing.assert_close(samples, load_file(STORED / "samples.safetensors")["samples"], rtol=0, atol=1e-3)
