import json
import shutil
import sys

import datasets
import diffusers
import numpy as np
import pytest
import scipy.linalg
import torch
from huggingface_hub import ModelCard
from PIL import Image
from support import cli, make_pipeline, quick_config, random_pixels, refusal, seeded, two_processes, write_pictures

from ddpm_hf import EvaluationConfig, InputError, evaluate, load_pipeline, train
from ddpm_hf.evaluation import features, statistics
from ddpm_hf.evaluation.quality import find_caveats
from ddpm_hf.models.guide import Guide
from ddpm_hf.unet import multiplications

A, B = torch.randn(60, 5, generator=seeded()), torch.randn(40, 5, generator=seeded(1)) * 1.5 + 0.5


def test_frechet_distance_is_the_textbooks():
    a, b = np.cov(A.T.double()), np.cov(B.T.double())
    expected = float((A.mean(0) - B.mean(0)).square().sum()) + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert statistics.frechet_distance(A, B) == pytest.approx(expected, rel=1e-5)
    assert statistics.frechet_distance(A[:3], A[:3]) == pytest.approx(0, abs=1e-5)


def test_kernel_distance_is_the_unbiased_mmd():
    def mean(x, y):
        return np.mean([(p @ q / 5 + 1) ** 3 for i, p in enumerate(x) for j, q in enumerate(y) if x is not y or i != j])

    a, b = A.double().numpy(), B.double().numpy()
    assert statistics.kernel_distance(A, B) == pytest.approx(mean(a, a) + mean(b, b) - 2 * mean(a, b))


def test_inception_score_counts_confident_classes():
    assert statistics.inception_score(1000 * torch.eye(4).repeat_interleave(50, 0)) == pytest.approx(4)
    assert statistics.inception_score(torch.zeros(200, 4)) == pytest.approx(1)


def test_a_dropped_mode_costs_recall_and_not_precision():
    data = torch.cat([A, A + 100])
    assert statistics.share_inside(A, data) == 1 and statistics.share_inside(data, A) == 0.5


def test_scores_carry_their_method_and_reach_the_card(finished_run, pictures, small_dino, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    options = ["--num_images", 6, "--num_inference_steps", 2, "--dinov2_model", small_dino, "--output_dir", tmp_path]
    scores = cli(
        "evaluate",
        run,
        pictures,
        "--metrics",
        "bpd,fd_dinov2,kid_dinov2,precision,recall,nearest",
        "--write_card",
        *options,
    )
    assert scores["bpd"]["value"] == pytest.approx(scores["bpd"]["rate"] + scores["bpd"]["decoder"])
    assert (scores["recall"]["count"], scores["recall"]["real_count"], scores["recall"]["comparable"]) == (6, 20, False)
    recorded = {
        result.metric_type: result.metric_value for result in ModelCard.load(run / "README.md").data.eval_results
    }
    assert recorded == pytest.approx({name: score["value"] for name, score in scores.items()}, abs=1e-4)
    assert (tmp_path / "nearest.png").exists() and str(tmp_path.parent) not in (run / "README.md").read_text()


def test_a_folder_of_copies_is_seen_as_such_and_real_features_are_cached(small_dino, tmp_path, monkeypatch):
    data, counts, call = write_pictures(tmp_path / "data", 12, seed=5), [], features.FeatureNetwork.__call__
    cli("inspect", data, "--output_dir", tmp_path / "copies")
    monkeypatch.setattr(features.FeatureNetwork, "__call__", lambda self, x: counts.append(len(x)) or call(self, x))
    config = EvaluationConfig(
        train_data_dir=data, metrics="fd_dinov2,precision,nearest", dinov2_model=small_dino, output_dir=tmp_path
    )
    for _ in range(2):
        values = [score["value"] for score in evaluate(tmp_path / "copies", config).values()]
        assert values == pytest.approx([0, 1, 0], abs=1e-2)
    assert counts == [12, 12, 12]


@pytest.mark.pretrained
def test_dinov2_features_are_transformers_own():
    from transformers import AutoModel

    picture = Image.fromarray(np.kron(random_pixels((4, 4)), np.ones((8, 8, 1), np.uint8)))
    ours = features.dinov2("facebook/dinov2-small", torch.device("cpu"), torch.float32)
    x = (np.asarray(picture.resize((224, 224), Image.Resampling.BICUBIC)) / 255 - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    expected = AutoModel.from_pretrained("facebook/dinov2-small")(torch.tensor(x).float().permute(2, 0, 1)[None])
    got = ours(torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 127.5 - 1)
    assert torch.cosine_similarity(got, expected.last_hidden_state[:, 0]) > 0.995


def test_inception_scores_on_stand_in_weights(pictures, tmp_path, monkeypatch):
    port = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    from safetensors.torch import save_file

    with monkeypatch.context() as patch:
        patch.setattr(port, "load_state_dict_from_url", lambda *arguments, **options: None)
        patch.setattr(port.FeatureExtractorInceptionV3, "load_state_dict", lambda self, weights: None)
        model = port.FeatureExtractorInceptionV3("stand-in", ["2048"])
    for parameter in model.parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_normal_(parameter, generator=seeded())
    save_file(model.state_dict(), tmp_path / "stand-in.safetensors")
    config = EvaluationConfig(
        train_data_dir=pictures / "cat", metrics="fid,is,kid", inception_weights=tmp_path / "stand-in.safetensors"
    )
    same, other = (evaluate(pictures / name, config) for name in ("cat", "dog"))
    assert (
        same["fid"]["value"] < other["fid"]["value"] / 100
        and same["is"]["value"] >= 1
        and not same["kid"]["comparable"]
    )


def test_a_stock_pipeline_gets_the_scores_of_ours(pipe, pictures):
    config = EvaluationConfig(train_data_dir=pictures, metrics="bpd", num_images=4)
    stock = diffusers.DDPMPipeline(pipe.unet, diffusers.DDPMScheduler.from_config(pipe.scheduler.config))
    assert evaluate(stock, config) == evaluate(pipe, config)


def test_a_conditional_model_is_scored(pictures, small_dino):
    config = EvaluationConfig(
        train_data_dir=pictures,
        metrics="bpd,fd_dinov2",
        num_images=4,
        num_inference_steps=2,
        guidance_scale=2,
        dinov2_model=small_dino,
    )
    assert all(score["value"] > 0 for score in evaluate(make_pipeline(["dog", "cat"]), config).values())


@pytest.mark.slow
def test_two_processes_give_one_processs_scores(pipe, pictures, small_dino, tmp_path):
    pipe.save_pretrained(tmp_path)
    words = [
        "evaluate",
        tmp_path,
        pictures,
        "--metrics=bpd,fd_dinov2",
        "--num_images=5",
        "--precision=fp32",
        "--dinov2_model",
        small_dino,
    ]
    shared = json.loads(two_processes("-m", "ddpm_hf", *words, "--json").stdout)
    for name, score in cli(*words).items():
        assert shared[name]["value"] == pytest.approx(score["value"], rel=1e-3)


def test_mismatches_and_missing_extras_give_one_line(finished_run, pictures, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    for words, cause in [
        ([finished_run, write_pictures(tmp_path / "large", 2, (16, 16))], "--resolution 8x8"),
        ([finished_run, write_pictures(tmp_path / "grey", 2, channels=1)], "--channels 3"),
        ([finished_run, pictures, "--metrics", "fid"], "torch-fidelity"),
        ([finished_run, pictures, "--metrics", "fdi"], "fd_dinov2"),
        ([pictures, pictures, "--metrics=bpd"], "bpd needs a model"),
    ]:
        assert cause in refusal(capsys, "evaluate", *words)


def test_a_conditional_model_is_never_scored_unconditionally_unsaid(pictures, small_dino, tmp_path):
    def score(names, data):
        options = {"metrics": "fd_dinov2", "num_images": 4, "num_inference_steps": 2, "dinov2_model": small_dino}
        return evaluate(make_pipeline(names), EvaluationConfig(dataset_name=data, **options))["fd_dinov2"]

    with pytest.raises(InputError, match="does not know: unknown class 'dog'"):
        score(["cat", "bird"], pictures)
    assert score(["cat", "dog"], pictures / "cat")["classes"].startswith("none")
    columns = {"image": [Image.new("RGB", (8, 8), "red")] * 4, "kind": ["cat", "dog"] * 2, "size": [1, 1, 2, 2]}
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "two.parquet")
    with pytest.raises(InputError, match="label_column"):
        score(["cat", "dog"], tmp_path / "two.parquet")


@pytest.mark.warns("^Could not write nearest")
def test_nearest_spares_a_picture_of_that_name_and_survives_one_that_cannot_be_written(pictures, small_dino, tmp_path):
    (tmp_path / "nearest.png").write_text("mine")
    for folder, sheet in ((tmp_path, str(tmp_path / "nearest-2.png")), (tmp_path / "nearest.png", None)):
        config = EvaluationConfig(
            train_data_dir=pictures / "cat", metrics="nearest", dinov2_model=small_dino, output_dir=folder
        )
        score = evaluate(pictures / "dog", config)["nearest"]
        assert score["sheet"] == sheet and score["value"] > 0 and (tmp_path / "nearest.png").read_text() == "mine"


def test_only_a_published_protocol_is_called_comparable(small_dino, monkeypatch):
    monkeypatch.setattr(features, "PUBLISHED_DINO", small_dino)
    exact, rounded = (
        features.dinov2(small_dino, torch.device("cpu"), dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    assert not find_caveats("fd_dinov2", exact, 50_000)
    for case in (
        ("fd_dinov2", rounded, 50_000),
        ("fd_dinov2", exact, 49_999),
        ("precision", exact, 50_000),
        ("recall", exact, 50_000),
    ):
        assert len(find_caveats(*case)) == 1


def test_duplicates_in_the_data_hide_no_copies(small_dino, tmp_path):
    for name in ("once", "twice/a", "twice/b"):
        write_pictures(tmp_path / name, 12)
    samples = write_pictures(tmp_path / "samples", 6, seed=1)
    options = {
        "metrics": "nearest,precision,recall",
        "dinov2_model": small_dino,
        "output_dir": tmp_path,
        "precision": "fp32",
    }
    once, twice = (
        evaluate(samples, EvaluationConfig(train_data_dir=tmp_path / name, **options)) for name in ("once", "twice")
    )
    assert [score["value"] for score in twice.values()] == pytest.approx([score["value"] for score in once.values()])


def test_camera_photos_are_read_as_training_read_them(tmp_path):
    photos = write_pictures(tmp_path / "photos", 2, (300, 400))
    train(quick_config(photos, tmp_path / "run", resolution=8, channels=1, max_train_steps=1))
    assert cli("evaluate", tmp_path / "run", photos, "--metrics=bpd")["bpd"]["count"] == 2


@pytest.mark.warns("^Could not load DINOv2")
def test_a_bare_evaluate_scores_unseen_pictures_quality_beside_its_floor_and_copies(small_dino, tmp_path, caplog):
    data = write_pictures(tmp_path / "data", 100)
    for file in data.iterdir():  # dark, and so unlike an untrained model's noise
        Image.open(file).point(lambda value: value // 4).save(file)
    train(quick_config(data, tmp_path / "run", max_train_steps=1))
    words = ["evaluate", tmp_path / "run", data, "--num_inference_steps=2", "--dinov2_model"]
    scores = cli(*words, small_dino, "--write_card")
    assert list(scores) == ["bpd", "fd_dinov2", "copies"] and {score["better"] for score in scores.values()} == {
        "lower"
    }
    unseen = load_pipeline(tmp_path / "run").bits_per_dim([data / "000.png", data / "099.png"])
    assert scores["bpd"]["held_out"] and scores["bpd"]["value"] == pytest.approx(unseen.bpd, rel=1e-4)
    distance = scores["fd_dinov2"]
    assert (distance["count"], distance["real_count"]) == (50, 50) and 0 < distance["floor"] < distance["value"]
    assert scores["copies"]["value"] == 0 and scores["copies"]["real_count"] == 100
    assert list(cli(*words, tmp_path / "absent", "--num_images=4")) == ["bpd", "copies"] and "DINOv2" in caplog.text


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 16),
        ({"autoguidance_scale": 1}, 32),
        ({"sampler": "ddim"}, 32),
        ({"sampler": "ddim", "autoguidance_scale": 2}, 16),
    ],
    ids=str,
)
def test_a_summary_pays_for_the_guide_only_if_it_is_used(options, count, pipe, small_dino, tmp_path, monkeypatch):
    time_for_32 = 32 * 20 * 1.5e-11 * multiplications(pipe.unet)
    monkeypatch.setattr("ddpm_hf.evaluation.scores.SAMPLING_SECONDS", time_for_32)
    pipe.guide = Guide(pipe.unet, 512)
    data = write_pictures(tmp_path, 70)
    config = EvaluationConfig(train_data_dir=data, dinov2_model=small_dino, num_inference_steps=1, **options)
    assert evaluate(pipe, config)["copies"]["count"] == count


@pytest.mark.parametrize(("metrics", "name"), [(None, "a local DINOv2 at 112 pixels"), ("fd_dinov2", "a local DINOv2")])
def test_a_summary_says_that_its_features_are_the_quick_ones(metrics, name, pipe, small_dino, tmp_path):
    data = write_pictures(tmp_path, 12)
    config = EvaluationConfig(
        train_data_dir=data, dinov2_model=small_dino, num_images=4, num_inference_steps=1, metrics=metrics
    )
    assert evaluate(pipe, config)["fd_dinov2"]["feature_network"] == name
