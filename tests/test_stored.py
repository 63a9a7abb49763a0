"""What releases saved.

`stored/format-1` is a run of commit 9112b72: its third step, and its tuned end. `stored/format-2` is a run on two
pictures, so augmented and with a kept state: its step 102, its end at step 105, and a student of that.
`stored/format-3` is such a run with a guide: its step 1,022, and its end at step 1,025, by when it has the next guide.
"""

import shutil

import torch
from safetensors.torch import load_file
from support import ROOT, WEIGHTS, quick_config, seeded, whole_state, write_pictures

from ddpm_hf import TrainConfig, load_pipeline, train

STORED = ROOT / "tests/stored/format-1"


def test_a_stored_checkpoint_resumes_to_the_same_end(tmp_path):
    run = shutil.copytree(STORED / "checkpoint-3", tmp_path / "run/checkpoint-3").parent
    pictures = write_pictures(tmp_path / "pictures", 8)
    train(quick_config(pictures, run, model=None, mixed_precision="no", resume_from_checkpoint="latest"))
    torch.testing.assert_close(load_file(run / WEIGHTS), load_file(STORED / "tuned" / WEIGHTS), rtol=0, atol=2e-4)


def test_a_stored_fit_is_still_used():
    samples = load_pipeline(STORED / "tuned")(2, seeded(), 4, "pt", precision="fp32").images
    torch.testing.assert_close(samples, load_file(STORED / "samples.safetensors")["samples"], rtol=0, atol=1e-3)


def test_a_stored_checkpoint_of_format_2_resumes_with_its_augmentation_and_kept_state(tmp_path):
    stored = STORED.with_name("format-2")
    run = shutil.copytree(stored / "checkpoint-102", tmp_path / "run/checkpoint-102").parent
    train(
        TrainConfig(
            train_data_dir=write_pictures(tmp_path / "pictures", 2), output_dir=run, resume_from_checkpoint="latest"
        )
    )
    torch.testing.assert_close(load_file(run / WEIGHTS), load_file(stored / "end.safetensors"), rtol=0, atol=2e-4)
    before, after = whole_state(stored, 102), whole_state(run, 105)
    kept = [name for name in before if "/kept/" in name]
    assert kept and all(torch.equal(after[name], before[name]) for name in kept)


def test_a_stored_student_gives_its_pictures():
    stored = STORED.with_name("format-2")
    samples = load_pipeline(stored / "student")(2, seeded(), output_type="pt", precision="fp32").images
    torch.testing.assert_close(samples, load_file(stored / "samples.safetensors")["samples"], rtol=0, atol=1e-3)


def test_a_stored_checkpoint_of_format_3_samples_with_its_guide_and_resumes_to_the_next(tmp_path):
    stored = STORED.with_name("format-3")
    samples = load_pipeline(stored / "checkpoint-1022")(2, seeded(), 4, "pt", precision="fp32").images
    torch.testing.assert_close(samples, load_file(stored / "samples.safetensors")["samples"], rtol=0, atol=1e-3)
    run = shutil.copytree(stored / "checkpoint-1022", tmp_path / "run/checkpoint-1022").parent
    pictures = write_pictures(tmp_path / "pictures", 2)
    train(TrainConfig(train_data_dir=pictures, output_dir=run, resume_from_checkpoint="latest"))
    end = run / "checkpoint-1025"
    torch.testing.assert_close(load_file(end / WEIGHTS), load_file(stored / "end.safetensors"), rtol=0, atol=2e-4)
    guide, before = load_pipeline(end).guide, whole_state(stored, 1022)
    assert guide.steps == 512
    for name, value in guide.unet.state_dict().items():
        assert torch.equal(value, before[f"callbacks/GuideKeeper.0/{name}"])
