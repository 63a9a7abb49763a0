"""We delete or replace only what we can prove that we wrote."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from PIL import Image
from support import WEIGHTS, at_step, cli, contents, quick_config, quick_flags, refusal, steps_of, write_pictures

from ddpm_hf import DistillConfig, InputError, distill, load_pipeline, train
from ddpm_hf.cli import build_parser
from ddpm_hf.cli.models import CREDIT
from ddpm_hf.pipeline.sample import Series
from ddpm_hf.runs import checkpoints
from ddpm_hf.runs.output_folder import OutputFolder
from ddpm_hf.runs.run_folder import RunFolder
from ddpm_hf.training import guides

LATEST = {"resume_from_checkpoint": "latest"}
OVERWRITE = "--overwrite_output_dir"
QUICK_TUNE = ["--step_counts", 4, "--num_images", 8]


def sample(model, folder, *more):
    return ["sample", model, "--output_dir", folder, "--num_inference_steps=2", "--num_images=3", *more]


def as_released(folder):
    """Releases up to 02690ed kept no list, and recorded some settings only in the folder's marker."""
    shutil.rmtree(folder / ".ddpm-hf")
    for checkpoint in folder.glob("checkpoint-*"):
        state = checkpoints.read_state(checkpoint)
        del state["files"], state["settings"]["checkpointing_steps"]
        (checkpoint / "training_state.json").unlink()
        checkpoints.write_state(checkpoint, state | {"format_version": 1})
    return folder


def fail(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


class TestPictures:
    @pytest.mark.parametrize("flags", [[], [OVERWRITE]])
    def test_numbered_originals_are_refused_with_no_advice_to_overwrite(self, flags, run, tmp_path, capsys):
        photos = write_pictures(tmp_path / "celeba", 4)
        for path in list(photos.iterdir()):
            path.rename(path.with_name(f"{int(path.stem) + 1:06d}.png"))
        before = contents(photos)
        for words in (["inspect", photos, "--output_dir", photos], sample(run, photos)):
            message = refusal(capsys, *words, *flags)
            assert "000001.png" in message and OVERWRITE not in message and contents(photos) == before

    def test_our_own_pictures_are_safe_as_inputs(self, run, tmp_path, capsys):
        out = tmp_path / "out"
        cli(*sample(run, out))
        before = contents(out)
        assert "is an input" in refusal(capsys, *sample(run, out, OVERWRITE, "--image", out / "000001.png"))
        assert "is an input" in refusal(capsys, "inspect", out, "--output_dir", out, OVERWRITE)
        assert contents(out) == before
        cli(*sample(run, out, OVERWRITE, "--image", out / "000002.png", "--num_images=1"))
        assert (out / "000002.png").read_bytes() == before["000002.png"] and not (out / "000001.png").exists()

    def test_an_edited_picture_is_the_users(self, run, tmp_path, capsys):
        cli(*sample(run, tmp_path / "out"))
        Image.new("RGB", (8, 8), "red").save(tmp_path / "out/000002.png")
        assert "has been edited" in refusal(capsys, *sample(run, tmp_path / "out", OVERWRITE))
        cli(*sample(run, tmp_path / "out", OVERWRITE, "--num_images=1"))
        assert {path.name for path in tmp_path.glob("out/*.png")} == {"000000.png", "000002.png"}

    def test_earlier_pictures_stay_until_all_the_new_are_made(self, run, tmp_path, capsys, monkeypatch):
        cli(*sample(run, tmp_path / "out"))
        before, draw = contents(tmp_path / "out"), Series._draw
        monkeypatch.setattr(Series, "_draw", lambda self, at, *a, **k: (fail if at[0] else draw)(self, at, *a, **k))
        refusal(capsys, *sample(run, tmp_path / "out", OVERWRITE, "--batch_size=1", "--seed=1"))
        assert contents(tmp_path / "out") == before

    def test_pictures_without_a_list_are_the_users(self, run, tmp_path, capsys):
        cli(*sample(run, tmp_path / "out"))
        before = contents(as_released(tmp_path / "out"))
        assert "not a file of ours" in refusal(capsys, *sample(run, tmp_path / "out", OVERWRITE))
        assert {name: contents(tmp_path / "out")[name] for name in before} == before

    def test_a_figure_spares_its_input_and_other_files(self, run, pictures, tmp_path, capsys):
        photo = Path(shutil.copy(pictures / "cat/000.png", tmp_path / "photo.png"))
        words = ["figure", "forward", run, "--overwrite", "--output", photo, "--image"]
        assert "made from" in refusal(capsys, *words, photo)
        for _ in range(2):
            cli(*words, pictures / "cat/001.png")
        kept = list(tmp_path.glob("set-aside-*/*"))
        assert [path.read_bytes() for path in kept] == [(pictures / "cat/000.png").read_bytes()]


class TestRuns:
    @pytest.mark.parametrize("logging_dir", ["..", "absolute", "logs"])
    def test_only_our_own_tracker_files_go(self, logging_dir, pictures, tmp_path):
        logs = tmp_path / "elsewhere" if logging_dir == "absolute" else Path(logging_dir)
        tracked = (tmp_path / "run" / logs / "ddpm-hf").resolve()
        tracked.mkdir(parents=True)
        (tracked / "source.py").write_text("mine")
        options = {"logger": "tensorboard", "logging_dir": logs, "max_train_steps": 1, "overwrite_output_dir": True}
        for _ in range(2):
            train(quick_config(pictures, tmp_path / "run", **options))
        assert (tracked / "source.py").read_text() == "mine"
        assert len(list(tracked.glob("events*"))) == (1 if logging_dir == "logs" else 2)

    def test_the_demo_replaces_only_a_demo_and_spares_a_grid(self, pictures, tmp_path, capsys):
        train(quick_config(pictures, tmp_path, data_credit=CREDIT, max_train_steps=1))
        (tmp_path / "grid.png").write_text("mine")
        words = ["demo", "--output_dir", tmp_path, "--max_train_steps=1"]
        assert "already holds a run" in refusal(capsys, *words)
        assert cli(*words, OVERWRITE)["grid"].endswith("grid-2.png") and (tmp_path / "grid.png").read_text() == "mine"

    def test_a_readme_and_a_card_of_the_users_own_both_stay(self, pictures, tmp_path):
        for name in ("README.md", "model_card.md"):
            (tmp_path / name).write_text("---\ntags: [ddpm-hf]\n---\nmine")
        for steps in (1, 2):
            train(quick_config(pictures, tmp_path, max_train_steps=steps, **LATEST))
        cli("tune", tmp_path, "--output_dir", tmp_path, OVERWRITE, *QUICK_TUNE)
        assert all((tmp_path / name).read_text().endswith("\nmine") for name in ("README.md", "model_card.md"))
        assert "| Steps | 2 at" in (tmp_path / "model_card-2.md").read_text()

    @pytest.mark.parametrize("step", [1, 3])
    def test_the_old_run_stays_until_the_new_has_a_checkpoint(self, step, run, pictures, monkeypatch):
        before, seen = contents(run), {}
        at_step(monkeypatch, step, lambda: seen.update(contents(run)))
        train(quick_config(pictures, run, max_train_steps=4, seed=1, logging_steps=1, overwrite_output_dir=True))
        assert all(seen[name] == content for name, content in before.items() if not name.startswith(".ddpm-hf"))
        assert {path.name for path in run.iterdir() if path.is_dir()} == {
            ".ddpm-hf",
            "checkpoint-4",
            "previews",
            "scheduler",
            "unet",
        }
        assert len((run / "log.jsonl").read_text().splitlines()) == steps_of(run) == 4

    def test_a_failed_overwrite_changes_nothing(self, run, pictures, capsys):
        before = contents(run)
        assert "--learning_rate" in refusal(capsys, "train", *quick_flags(pictures, run, learning_rate=1e30), OVERWRITE)
        assert contents(run) == before

    def test_an_edited_model_is_never_replaced(self, run, pictures, capsys):
        config = run / "scheduler/scheduler_config.json"
        config.write_text(config.read_text().replace('"clip_sample": true', '"clip_sample": false'))
        for flags in ([], [OVERWRITE], ["--resume_from_checkpoint=latest"]):
            message = refusal(capsys, "train", *quick_flags(pictures, run, max_train_steps=7), *flags)
            assert "scheduler_config.json, which has been edited" in message and OVERWRITE not in message

    def test_pruning_spares_what_the_user_put_in_a_checkpoint(self, run, pictures):
        (run / "checkpoint-3/notes.txt").write_text("mine")
        with (run / "log.jsonl").open("a") as log:
            log.write("a note of mine\n")
        train(quick_config(pictures, run, max_train_steps=9, checkpoints_total_limit=2, **LATEST))
        assert contents(run / "checkpoint-3") == {"notes.txt": b"mine"}
        assert "a note of mine" in (run / "set-aside-1/log.jsonl").read_text()

    def test_tune_respects_a_live_run_a_checkpoint_and_another_run(self, run, pipe, tmp_path, capsys):
        pipe.save_pretrained(tmp_path / "other")
        before = contents(run)
        with RunFolder(run):
            assert "in use" in refusal(capsys, "tune", run, "--output_dir", run, OVERWRITE)
        inner = run / "checkpoint-3"
        assert "is a checkpoint" in refusal(capsys, "tune", inner, "--output_dir", inner, OVERWRITE)
        assert "another model's run" in refusal(capsys, "tune", tmp_path / "other", "--output_dir", run, OVERWRITE)
        assert "not a file of ours" in refusal(capsys, "tune", run, "--output_dir", tmp_path / "other", OVERWRITE)
        assert contents(run) == before

    @pytest.mark.warns("^bpd: ")
    def test_a_full_disk_leaves_the_card_whole_and_the_scores_said(self, run, pictures, capsys, caplog, monkeypatch):
        card = (run / "README.md").read_bytes()
        monkeypatch.setattr(Path, "write_bytes", fail)
        assert "unchanged" in refusal(
            capsys, "evaluate", run, pictures, "--metrics=bpd", "--num_images=1", "--write_card"
        )
        assert (run / "README.md").read_bytes() == card and "bpd: " in caplog.text

    def test_a_tilde_is_the_home_folder(self, run, pictures, tmp_path, capsys, monkeypatch):
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        cli(*sample("~/run", "~/out"))
        load_pipeline("~/run").save_pretrained("~/copy")
        flags = quick_flags(pictures, run, model=None, overwrite_output_dir=True)
        message = refusal(capsys, "train", *flags, "--pretrained_model_name_or_path=~/run")
        assert f"the model to start from lies in {run}," in message and "choose another --output_dir" in message
        train(quick_config(pictures, "~/new", max_train_steps=1))
        assert {path.name for path in tmp_path.iterdir()} == {"run", "out", "out-grid.png", ".ddpm-hf", "copy", "new"}

    def test_a_linked_checkpoint_resumes_and_is_never_pruned(self, run, pictures, tmp_path):
        archive = (run / "checkpoint-6").rename(tmp_path / "archive")
        (run / "checkpoint-6").symlink_to(tmp_path / "away")
        with pytest.raises(InputError, match="links to .*away, which is not there"):
            train(quick_config(pictures, run, max_train_steps=7, **LATEST))
        archive.rename(tmp_path / "away")
        before = contents(tmp_path / "away")
        train(quick_config(pictures, run, max_train_steps=12, checkpoints_total_limit=2, **LATEST))
        assert steps_of(run) == 12 and contents(tmp_path / "away") == before

    def test_an_unreadable_checkpoint_is_not_called_damaged(self, run, pictures, monkeypatch):
        def deny(path):
            raise PermissionError(errno.EACCES, "Permission denied")

        monkeypatch.setattr(checkpoints, "checksum", deny)
        with pytest.raises(InputError, match="^cannot read .*checkpoint-6.*Permission denied$"):
            train(quick_config(pictures, run, max_train_steps=7, overwrite_output_dir=True, **LATEST))

    def test_every_file_follows_the_umask(self, pictures, tmp_path):
        before = os.umask(0o027)
        try:
            train(quick_config(pictures, tmp_path, max_train_steps=1))
        finally:
            os.umask(before)
        assert {
            stat.S_IMODE((tmp_path / name).stat().st_mode) for name in contents(tmp_path) if "lock" not in name
        } == {0o640}


class TestEveryFile:
    """The files are found by walking real folders, so that a new one cannot escape the rule."""

    @pytest.fixture(params=["plain", "latent with a guide", "paired", "student", "tuned"])
    def job(self, request, finished_run, pictures, small_autoencoder, tmp_path, monkeypatch):
        monkeypatch.setattr(guides, "FIRST_STEP", 1)
        options = {"max_train_steps": 2, "overwrite_output_dir": True}
        if request.param == "student":
            return lambda out: distill(finished_run, DistillConfig(output_dir=out, train_batch_size=2, **options))
        if request.param == "tuned":
            train(quick_config(pictures, tmp_path / "source", autoencoder=small_autoencoder, **options))
            words = ["tune", tmp_path / "source", OVERWRITE, *QUICK_TUNE, "--output_dir"]
            return lambda out: (args := build_parser().parse_args(map(str, [*words, out]))).run(args)
        options |= {"autoencoder": small_autoencoder} if "latent" in request.param else {}
        options |= {"condition_from": "grey"} if "paired" in request.param else {}
        return lambda out: train(quick_config(pictures, out, **options))

    def test_a_file_or_link_of_the_users_is_refused_before_any_work(self, job, tmp_path):
        job(tmp_path / "real")
        names = {name for name in contents(tmp_path / "real") if not name.startswith(".ddpm-hf")} - {"README.md"}
        folders = {Path(name).parts[0] for name in names if "/" in name}
        cases = [(name, "file") for name in names] + [(name, kind) for name in folders for kind in ("file", "link")]
        for number, (name, kind) in enumerate(sorted(cases)):
            out = tmp_path / f"case-{number}/out"
            (out / name).parent.mkdir(parents=True)
            if kind == "link":
                (out / name).symlink_to(shutil.copytree(tmp_path / "real" / name, out.parent / "elsewhere"))
            else:
                (out / name).write_text("mine")
            before = contents(out.parent)
            with pytest.raises(InputError, match=Path(name).parts[0]):
                job(out)
            assert contents(out.parent) == before, name

    def test_a_link_that_appears_during_a_run_is_not_followed(self, run, pictures, tmp_path, monkeypatch):
        monkeypatch.setattr(guides, "FIRST_STEP", 1)
        out, elsewhere = tmp_path / "out", run / "unet"
        before = contents(elsewhere)
        at_step(monkeypatch, 2, lambda: [(out / name).symlink_to(elsewhere) for name in ("guide", "previews", "unet")])
        train(quick_config(pictures, out))
        assert contents(elsewhere) == before and load_pipeline(out).guide and (out / "set-aside-1").exists()

    def test_a_resume_spares_an_edited_guide_and_previews_that_it_does_not_need(self, pictures, tmp_path, monkeypatch):
        monkeypatch.setattr(guides, "FIRST_STEP", 1)
        train(quick_config(pictures, tmp_path))
        (tmp_path / "previews/step-0000006.png").write_text("mine")
        train(quick_config(pictures, tmp_path, max_train_steps=7, **LATEST))
        assert (tmp_path / "previews/step-0000006.png").read_text() == "mine"
        (tmp_path / "guide/config.json").write_text((tmp_path / "guide/config.json").read_text() + "\n")
        with pytest.raises(InputError, match="guide.config.json, which has been edited"):
            train(quick_config(pictures, tmp_path, max_train_steps=8, **LATEST))


class TestReleasedRuns:
    def test_resuming_keeps_the_checkpoints_and_the_card(self, run, pictures):
        (run / "README.md").write_text((run / "README.md").read_text() + "\nMy words.\n")
        train(quick_config(pictures, as_released(run), max_train_steps=15, **LATEST))
        assert {path.name for path in run.glob("checkpoint-*")} == {f"checkpoint-{step}" for step in (3, 6, 9, 12, 15)}
        assert all(words in (run / "README.md").read_text() for words in ("My words.", "| Steps | 15 at"))

    def test_overwriting_deletes_only_what_checkpoints_vouch_for(self, run, pictures):
        before = contents(as_released(run))
        train(quick_config(pictures, run, max_train_steps=1, seed=1, overwrite_output_dir=True))
        lost = {name for name, content in before.items() if content not in contents(run).values()}
        assert lost and all(name.startswith("checkpoint-") or name == WEIGHTS for name in lost) and steps_of(run) == 1

    def test_one_that_went_back_is_not_its_abandoned_model(self, run):
        (as_released(run) / "checkpoint-6").rename(run / "set-aside-1-checkpoint-6")
        assert load_pipeline(run).unet.config["_ddpm_hf"]["training"]["steps"] == 3

    def test_a_stopped_one_is_its_newest_checkpoint(self, run):
        (as_released(run) / "model_index.json").unlink()
        assert load_pipeline(run).unet.config["_ddpm_hf"]["training"]["steps"] == 6


def test_a_list_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "outside").write_text("mine")
    with OutputFolder(tmp_path / "out", "test") as folder:
        folder.write("inside", lambda path: path.write_text("mine"))
    entry = json.loads(folder.file_list.path.read_text())
    folder.file_list.path.write_text(
        "\n".join(json.dumps(entry | {"name": name}) for name in ("../outside", str(tmp_path / "outside")))
    )
    with OutputFolder(tmp_path / "out", "test") as folder:
        folder.remove(folder.listed())
    assert (tmp_path / "outside").exists()
