import numpy as np
import pytest
from PIL import Image
from support import cli, python, refusal

from ddpm_hf import load_pipeline
from ddpm_hf.cli import main


def pixels_in(folder):
    return np.stack([Image.open(path) for path in sorted(folder.glob("0*.png"))]).astype(int)


@pytest.fixture
def model(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_sample_gives_each_number_its_own_noise(model, tmp_path):
    for name, count, size in (("a", 5, 2), ("b", 3, 3)):
        cli(
            "sample",
            model,
            "--num_images",
            count,
            "--batch_size",
            size,
            "--output_dir",
            tmp_path / name,
            "--sampler=ddpm",
            "--precision=fp32",
        )
    a, b = pixels_in(tmp_path / "a"), pixels_in(tmp_path / "b")
    assert len(np.unique(a, axis=0)) == 5 and np.abs(a[:3] - b).max() <= 1 and (tmp_path / "a-grid.png").exists()


def test_sample_never_overwrites_silently(finished_run, tmp_path, capsys):
    words = ["sample", finished_run / "checkpoint-3", "--output_dir", tmp_path, "--num_inference_steps=2"]
    cli(*words, "--num_images=3")
    assert "--overwrite_output_dir" in refusal(capsys, *words)
    assert "no classes" in refusal(capsys, *words, "--overwrite_output_dir", "--class_labels=cat")
    assert len(pixels_in(tmp_path)) == 3
    cli(*words, "--num_images=2", "--overwrite_output_dir")
    assert len(pixels_in(tmp_path)) == 2


def test_sample_inpaints(model, pictures, tmp_path):
    Image.fromarray(np.eye(8, dtype=bool)).save(tmp_path / "mask.png")
    original = pictures / "cat/000.png"
    cli(
        "sample",
        model,
        "--image",
        original,
        "--mask_image",
        tmp_path / "mask.png",
        "--num_images=1",
        "--num_inference_steps=3",
        "--output_dir",
        tmp_path / "out",
    )
    assert np.array_equal((pixels_in(tmp_path / "out")[0] != Image.open(original)).any(2), np.eye(8))


def test_inspect_writes_the_first_pictures_in_order(pictures, tmp_path):
    assert cli("inspect", "--train_data_dir", pictures, "--output_dir", tmp_path, "--num_images=3")["count"] == 20
    assert np.array_equal(pixels_in(tmp_path), pixels_in(pictures / "cat")[:3])


def test_tune_writes_a_copy(model, tmp_path, capsys):
    words = ["tune", model, "--output_dir", tmp_path / "tuned", "--step_counts", 4, "--num_images", 16]
    errors = cli(*words)["errors"]["4"]
    assert errors["after"] < errors["before"] and "_ddpm_hf" in load_pipeline(tmp_path / "tuned").scheduler.config
    assert "not empty" in refusal(capsys, *words) and "_ddpm_hf" not in load_pipeline(model).scheduler.config


@pytest.mark.parametrize(
    ("kind", "count", "cells"),
    [("forward", 1, (11, 1)), ("progressive", 0, (12, 4)), ("latents", 0, (5, 4)), ("interpolate", 2, (11, 1))],
)
def test_figures(kind, count, cells, model, pictures, tmp_path):
    images = ["--image", *sorted(pictures.glob("cat/*"))[:count]] if count else []
    files = cli("figure", kind, model, "--output", tmp_path / "figure.png", *images)["files"]
    sheet = Image.open(files[0])
    assert sheet.size == tuple(66 * cell + 2 for cell in cells)
    if count:
        assert np.array_equal(np.asarray(sheet)[2:66:8, 2:66:8], Image.open(images[1]))
    if kind == "progressive":
        assert Image.open(files[1]).n_frames > 6


def test_branches_differ_less_the_later_they_part(pipe):
    sheet = np.asarray(pipe.shared_latents([50, 3], 2)).astype(int)
    early, late = (np.abs(sheet[top : top + 64, 68:132] - sheet[top : top + 64, 134:198]).mean() for top in (2, 68))
    assert late < early / 2


def test_rate_distortion_plot(model, pictures, tmp_path):
    cli(
        "figure",
        "rate-distortion",
        model,
        "--train_data_dir",
        pictures,
        "--num_images=2",
        "--output",
        tmp_path / "plot.png",
    )
    assert np.asarray(Image.open(tmp_path / "plot.png")).std() > 10


@pytest.mark.slow
def test_demo_can_run_twice(tmp_path):
    for _ in range(2):
        report = cli("demo", "--output_dir", tmp_path, "--max_train_steps=2")
    assert Image.open(report["grid"]).mode == "L" and "Zalando" in (tmp_path / "README.md").read_text()


def test_mistakes_give_one_line(tmp_path, capsys):
    assert "does not exist" in refusal(capsys, "sample", tmp_path / "typo", "--output_dir", tmp_path)
    assert "holds no model" in refusal(capsys, "push", tmp_path, "--hub_model_id", "a/b")
    assert "--num_images must be" in refusal(capsys, "sample", "x", "--num_images", "0")
    with pytest.raises(SystemExit):
        main(["sample", "x", "--num_images", "many"])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
def test_inspect_does_without_the_slow_imports(pictures):
    program = (
        "import sys, ddpm_hf.cli; ddpm_hf.cli.main(sys.argv[1:]); print({'diffusers', 'accelerate'} & {*sys.modules})"
    )
    assert python("-c", program, "inspect", pictures, "--condition_from=grey").stdout.endswith("set()\n")


@pytest.mark.slow
def test_a_timeout_of_decades_does_not_stop_a_download(finished_run, hub, tmp_path):
    cli("push", finished_run, "--hub_model_id=me/model")
    env = hub.env | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
    python("-m", "ddpm_hf", "sample", "me/model", "--num_images=1", "--num_inference_steps=1", env=env, cwd=tmp_path)
    assert (tmp_path / "samples/000000.png").exists()
