"""What people ask of the command line: which flags matter, which model is best, and whether it obeys its classes."""

import json
import logging
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli, make_pipeline, python, quick_config, refusal, seeded, write_pictures

from ddpm_hf import DDPMPipeline, EvaluationConfig, InputError, evaluate, load_pipeline, push, train
from ddpm_hf.cli import main
from ddpm_hf.cli.short_help import SCREENS
from ddpm_hf.data.training_set import load_training_set
from ddpm_hf.evaluation import held_out, statistics
from ddpm_hf.evaluation.results import Comparison, Scores, jackknife


@pytest.mark.parametrize("command", SCREENS)
def test_the_short_help_fits_a_screen_and_names_real_flags(command, capsys):
    texts = []
    for flag in ("-h", "--help"):
        with pytest.raises(SystemExit, match="0"):
            main([command, flag])
        texts.append(capsys.readouterr().out)
    short, full = (set(re.findall(r"--\w+", text)) for text in texts)
    assert short < full and len(texts[0].splitlines()) <= 24 and max(map(len, texts[0].splitlines())) < 80


def test_several_models_get_the_scores_that_each_gets_alone(finished_run, pictures, small_dino, capsys):
    models = [finished_run / "checkpoint-3", finished_run]
    flags = ["--num_images=10", "--num_inference_steps=2", f"--dinov2_model={small_dino}"]
    together = cli("evaluate", *models, pictures, *flags)
    assert together == cli("evaluate", *flags, *models, "--train_data_dir", pictures)
    for model in models:
        alone = cli("evaluate", model, pictures, *flags)
        assert {name: together[str(model)][name]["value"] for name in alone} == {
            n: s["value"] for n, s in alone.items()
        }
    assert main(["evaluate", *map(str, models), str(pictures), *flags]) == 0
    heading, *rows = capsys.readouterr().out.splitlines()[:3]
    assert "bpd (lower is better)" in heading and [row.split()[0] for row in rows] == [*map(str, models)]
    assert "one model at a time" in refusal(capsys, "evaluate", *models, pictures, "--write_card")


def test_models_of_different_sizes_are_not_compared(pipe, pictures):
    with pytest.raises(InputError, match="one size"):
        evaluate([pipe, make_pipeline(channels=1)], EvaluationConfig(train_data_dir=pictures))


@pytest.mark.parametrize(("shift", "least", "most"), [(0.0, 0, 5), (1.0, 38, 40)])
def test_only_a_real_difference_is_called_one(shift, least, most):
    generator, found = seeded(), 0
    for _ in range(40):
        real, first, second = torch.randn(3, 100, 8, generator=generator)
        comparison = Comparison()
        for name, x in (("a", first), ("b", second + shift)):
            estimates = jackknife(lambda kept, x=x, real=real: statistics.frechet_distance(x[kept], real), len(x))
            score = {"value": statistics.frechet_distance(x, real), "better": "lower", "jackknife": estimates}
            comparison[name] = Scores(fd=score)
        comparison.mark_best()
        found += not any(scores["fd"]["is_within_noise"] for scores in comparison.values())
    assert least <= found <= most


def test_names_in_a_table_stay_text():
    score = {"value": 1.0, "better": "lower", "is_best": True, "is_within_noise": False}
    assert "&lt;b&gt;" in Comparison({"<b>": Scores(bpd=score)})._repr_html_()


@pytest.mark.parametrize(("colours", "expected"), [((0, 1), 1.0), ((1, 0), 0.0), ((0, 0), 0.5)])
def test_class_accuracy_tells_a_model_that_obeys_from_one_that_does_not(
    colours, expected, small_dino, tmp_path, monkeypatch
):
    palette = np.array([[220, 30, 30], [30, 30, 220]])
    for label, name in enumerate(("cat", "dog")):
        (tmp_path / name).mkdir()
        for number in range(12):
            Image.new("RGB", (8, 8), tuple(palette[label] + number)).save(tmp_path / name / f"{number}.png")

    def paint(self, count, *arguments, class_labels, **options):
        drawn = torch.tensor(palette[[colours[label] for label in class_labels]]) / 255
        return [drawn.view(count, 3, 1, 1).expand(-1, -1, 8, 8)]

    monkeypatch.setattr(DDPMPipeline, "__call__", paint)
    config = EvaluationConfig(train_data_dir=tmp_path, num_images=8, dinov2_model=small_dino)
    score = evaluate(make_pipeline(["cat", "dog"]), config)["class_accuracy"]
    assert (score["value"], score["floor"], score["better"]) == (expected, 1.0, "higher")


def test_class_accuracy_needs_classes(pipe, pictures, small_dino):
    with pytest.raises(InputError, match="needs a model with classes"):
        evaluate(pipe, EvaluationConfig(train_data_dir=pictures, metrics="class_accuracy", dinov2_model=small_dino))


@pytest.mark.parametrize(
    ("classes", "expected"), [(["a", "b", "c"], {"a": 6, "b": 6, "c": 6}), (["a", "all"], {"all": 16})]
)
def test_all_classes_come_equally_often_unless_one_has_that_name(classes, expected, tmp_path):
    make_pipeline(classes).save_pretrained(tmp_path / "model")
    cli("sample", tmp_path / "model", "--class_labels=all", "--num_inference_steps=1", f"--output_dir={tmp_path}/out")
    rows = map(json.loads, (tmp_path / "out/metadata.jsonl").read_text().splitlines())
    assert Counter(row["label"] for row in rows) == expected


def test_a_runs_name_is_its_cards_title_until_it_is_pushed(pictures, hub, tmp_path):
    train(quick_config(pictures, tmp_path / "run", max_train_steps=1, run_name="wide/<b>second</b>"))
    assert "\n# wide/&lt;b&gt;second&lt;/b&gt;\n" in (tmp_path / "run/README.md").read_text()
    push(tmp_path / "run", "me/flowers")
    assert load_pipeline("me/flowers").info.history.run_name is None


@pytest.mark.parametrize("center_crop", [True, False])
def test_the_held_out_pictures_are_found_after_the_folder_has_changed(center_crop, small_dino, tmp_path, monkeypatch):
    data, seen, select = write_pictures(tmp_path / "data", 150, (8, 12)), [], held_out.select
    monkeypatch.setattr(
        "ddpm_hf.training.train.load_training_set", lambda *a: seen.append(load_training_set(*a)) or seen[0]
    )
    monkeypatch.setattr(held_out, "select", lambda *given: seen.append(select(*given)) or seen[-1])
    train(quick_config(data, tmp_path / "run", max_train_steps=1, resolution=8, center_crop=center_crop))
    withheld = seen[0].pictures.batch(seen[0].held_out_indices).clone()
    shutil.copy(write_pictures(tmp_path / "more", 1, (8, 12), seed=5) / "000.png", data / "0.png")
    score = cli("evaluate", tmp_path / "run", data, "--num_images=4", f"--dinov2_model={small_dino}")["bpd"]
    assert score["held_out"] and len(withheld) == 3 and torch.equal(seen[1].pictures.batch(seen[1].indices), withheld)


@pytest.mark.slow
def test_a_python_caller_sees_the_runs_messages_unless_it_chose_a_level(pictures, tmp_path):
    program = f"""
import logging, sys, ddpm_hf
for folder in ("loud", "quiet"):
    ddpm_hf.train(ddpm_hf.TrainConfig(train_data_dir={str(pictures)!r}, output_dir=folder, max_train_steps=1))
    logger = logging.getLogger("ddpm_hf")
    print(logger.level, logger.handlers)
    logger.setLevel("WARNING")
"""
    done = python("-c", program, cwd=tmp_path)
    assert done.stderr.count("not copying") == 1 and done.stdout == f"0 []\n{logging.WARNING} []\n"
