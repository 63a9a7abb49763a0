"""What releases saved.

`stored/format-1` is a run of commit 9112b72: its third step, and its tuned end. `stored/format-2` is a run on two
pictures, so augmented and with a kept state: its step 102, its end at step 105, and a student of that.
`stored/format-3` is such a run with a guide: its step 1,022, and its end at step 1,025, by when it has the next guide.
`stored/format-4` is a run on 72 pictures with clusters and a guide: its step 513, and its end at step 516.
`stored/run-0.1.0` is a whole run folder of release 0.1.0 at step 6, and the weights that this release resumed it to at
step 9.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import (
    ROOT,
    WEIGHTS,
    assert_identical,
    contents,
    quick_config,
    seeded,
    steps_of,
    whole_state,
    write_pictures,
)

from ddpm_hf import TrainConfig, load_pipeline, push, train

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


def test_a_stored_checkpoint_of_format_4_samples_and_resumes_with_its_clusters(tmp_path):
    stored = STORED.with_name("format-4")
    samples = load_pipeline(stored / "checkpoint-513")(4, seeded(), 4, "pt", precision="fp32").images
    torch.testing.assert_close(samples, load_file(stored / "samples.safetensors")["samples"], rtol=0, atol=1e-3)
    run = shutil.copytree(stored / "checkpoint-513", tmp_path / "run/checkpoint-513").parent
    pictures = write_pictures(tmp_path / "pictures", 72)
    pipe = train(TrainConfig(train_data_dir=pictures, output_dir=run, resume_from_checkpoint="latest")).pipeline
    end = pipe.unet.state_dict() | pipe.clusters.state_dict()
    torch.testing.assert_close(dict(end), load_file(stored / "end.safetensors"), rtol=0, atol=2e-4)


class TestAWholeRunOfTheFirstRelease:
    STORED = STORED.with_name("run-0.1.0")

    @pytest.fixture
    def run(self, tmp_path):
        return shutil.copytree(self.STORED / "run", tmp_path / "run")

    @pytest.fixture
    def pictures(self, tmp_path):
        return write_pictures(tmp_path / "pictures", 8)

    def test_it_loads_and_is_pushed_without_a_check(self, run, hub):
        before = contents(run)
        assert_identical(dict(load_pipeline(run, device="cpu").unet.state_dict()), load_file(run / WEIGHTS))
        assert push(run, "me/run") == push(run, "me/run") == "me/run"
        assert hub.files["me/run"][WEIGHTS] == before[WEIGHTS] and "samples.png" in hub.files["me/run"]
        assert b'from_pretrained("me/run")' in hub.files["me/run"]["README.md"] and contents(run) == before

    def test_it_resumes_to_the_same_weights(self, run, pictures):
        before = contents(run)
        train(TrainConfig(train_data_dir=pictures, output_dir=run, max_train_steps=9, resume_from_checkpoint="latest"))
        end = load_file(self.STORED / "end.safetensors")
        torch.testing.assert_close(load_file(run / WEIGHTS), end, rtol=0, atol=2e-4)
        after = contents(run)
        assert all(after[name] == before[name] for name in before if name.startswith(("checkpoint-", "previews/")))
        assert after["log.jsonl"].startswith(before["log.jsonl"]) and b"| Steps | 9 at" in after["README.md"]

    def test_overwriting_it_loses_nothing_of_the_users(self, run, pictures):
        edited = ("README.md", "log.jsonl", "samples.png", "previews/step-0000006.png", "checkpoint-3/unet/config.json")
        for name in (*edited, "notes.txt", "unet/notes.txt", "checkpoint-6/notes.txt"):
            with (run / name).open("a") as file:
                file.write(f"\nMy words in {name}.\n")
        mine = [content for content in contents(run).values() if b"My words" in content]
        train(quick_config(pictures, run, max_train_steps=1, overwrite_output_dir=True))
        assert len(mine) == 8 and set(mine) <= set(contents(run).values())
        assert steps_of(run) == 1 and not (run / "checkpoint-6" / WEIGHTS).exists()
