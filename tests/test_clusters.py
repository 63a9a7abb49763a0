"""Conditioning on clusters of the training pictures."""

import copy
import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import (
    WEIGHTS,
    assert_identical,
    cli,
    make_pipeline,
    quick_config,
    quick_flags,
    randomise,
    seeded,
    two_processes,
    whole_state,
)

from ddpm_hf import DistillConfig, InputError, distill, load_pipeline, push, train
from ddpm_hf.evaluation.guard import CopyCheck
from ddpm_hf.models.clusters import Clusters
from ddpm_hf.models.conditioning import Conditioning
from ddpm_hf.models.execution import inference
from ddpm_hf.models.guide import Guide
from ddpm_hf.models.info import Verdict
from ddpm_hf.training import clustering, copy_guard, guides
from ddpm_hf.training.denoising import DenoisingTask

OFFSETS = "clusters/diffusion_pytorch_model.safetensors"
EXACT = {"output_type": "np", "precision": "fp32"}
LATEST = {"resume_from_checkpoint": "latest"}
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Noisy red and blue pictures, 35 of each in each of two class folders."""
    root, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for label in ("a", "b"):
        (root / label).mkdir()
        for name, colour in COLOURS.items():
            for number in range(35):
                pixels = (colour + random.integers(-25, 25, (8, 8, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(root / label / f"{name}{number}.png")
    return root


@pytest.fixture(scope="module")
def options(small_dino):
    return {"clusters": True, "dinov2_model": small_dino}


@pytest.fixture(scope="module")
def clustered_run(colours, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clustered") / "run"
    train(quick_config(colours, folder, checkpointing_steps=3, **options))
    return folder


def with_clusters(pipe, sizes=(10, 30, 60), classes=(0, 0, 0)):
    pipe.clusters = Clusters(len(sizes), pipe.unet.time_embedding.linear_2.out_features)
    pipe.clusters.offsets.data.normal_(generator=seeded())
    pipe.clusters.sizes, pipe.clusters.classes = torch.tensor(sizes), torch.tensor(classes)
    return pipe


def drawn(pipe, **options):
    return pipe(2, seeded(), 4, **EXACT, **options).images


@pytest.mark.parametrize("seed", range(5))
def test_k_means_leaves_no_small_cluster_and_mixes_no_groups_that_lie_apart(seed):
    group = torch.arange(4).repeat_interleave(torch.tensor([200, 100, 60, 3]))
    features = torch.eye(16)[group] + 0.05 * torch.randn(len(group), 16, generator=seeded(seed))
    found = clustering.k_means(features, 24, seeded(seed))
    assert found.bincount().min() >= 16
    assert all(len(group[(found == cluster) & (group < 3)].unique()) == 1 for cluster in found.unique())
    assert not clustering.k_means(torch.ones(100, 16), 3, seeded(seed)).any()


def test_noise_chooses_among_the_clusters_of_its_class_in_the_datas_proportions():
    clusters = with_clusters(make_pipeline(), (10, 30, 60, 20, 20), (0, 0, 0, 2, 2)).clusters
    noise = torch.randn(20_000, 1, 1, 1, generator=seeded())
    for label, shares in enumerate([(0.1, 0.3, 0.6, 0, 0), (0, 0, 0, 0, 0), (0, 0, 0, 0.5, 0.5)]):
        chosen = clusters.for_sampling(noise, len(noise), (1, 1), Conditioning(torch.full((len(noise),), label)))
        assert chosen.mean(0).tolist() == pytest.approx(shares, abs=0.01)
    first = torch.tensor(clusters.first_values()).view(-1, 1, 1, 1)
    assert torch.equal(clusters.for_sampling(first, 5, (1, 1), Conditioning(clusters.classes)), torch.eye(5))


@pytest.mark.parametrize("is_rewritten", [True, False])
def test_the_network_is_told_the_cluster_and_the_guide_is_not(is_rewritten, monkeypatch):
    monkeypatch.setattr(inference, "runs_rewritten", lambda unet: is_rewritten)
    pipe = with_clusters(make_pipeline())
    pipe.guide = Guide(randomise(copy.deepcopy(pipe.unet), seed=1), 512, fade=[10, 20])
    x, t = torch.randn(3, 3, 8, 8, generator=seeded()), torch.tensor([5, 15, 30])
    x[:, 0, 0, 0] = torch.tensor([-2, -1, 0])
    ours = pipe.denoiser(3, "fp32", autoguidance_scale=3.0, latents=x)(x, t)
    stock = copy.deepcopy(pipe.unet)
    stock.class_embedding = torch.nn.Embedding.from_pretrained(pipe.clusters.offsets)
    with torch.no_grad():
        scales = torch.tensor([3.0, 2.0, 1.0]).view(3, 1, 1, 1)
        expected = torch.lerp(pipe.guide.unet(x, t).sample, stock(x, t, torch.arange(3)).sample, scales)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_the_temperature_scales_the_noise_of_new_pictures_only():
    plain, cool = make_pipeline(), make_pipeline()
    plain.guide, cool.guide = Guide(randomise(copy.deepcopy(plain.unet), seed=1), 512), None
    cool.guide = Guide(plain.guide.unet, 512, temperature=0.5)
    noise = torch.randn(2, 3, 8, 8, generator=seeded())
    assert np.array_equal(drawn(cool), drawn(plain, latents=noise / 2))
    for options in ({"image": drawn(plain)}, {"autoguidance_scale": 1}):
        assert np.array_equal(drawn(cool, **options), drawn(plain, **options))
    exact = cool(8, seeded(1), 40, **EXACT).images
    before = np.abs(cool(8, seeded(1), 4, **EXACT).images - exact).mean()
    cool.tune([4], 32, precision="fp32")
    assert np.abs(cool(8, seeded(1), 4, **EXACT).images - exact).mean() < before


def test_edits_the_bound_and_unguided_samplers_take_no_cluster():
    plain, pipe = make_pipeline(), with_clusters(make_pipeline())
    image, mask = drawn(plain), np.eye(8, dtype=np.float32)
    assert np.abs(drawn(pipe) - image).mean() > 0.01
    assert np.array_equal(drawn(pipe, image=image, strength=1), drawn(pipe))
    for options in ({"sampler": "ddpm"}, {"sampler": "ddim"}, {"image": image}, {"image": image, "mask_image": mask}):
        np.testing.assert_allclose(drawn(pipe, **options), drawn(plain, **options), atol=1e-3)
    assert pipe.bits_per_dim(image, precision="fp32").bpd == pytest.approx(
        plain.bits_per_dim(image, precision="fp32").bpd
    )


def test_guidance_by_class_drops_the_cluster_with_the_class():
    pipe = with_clusters(make_pipeline(["cat", "dog"]), classes=(0, 1, 1))
    denoiser = pipe.denoiser(2, "fp32", ["cat", "dog"], 2.0, latents=torch.zeros(2, 3, 8, 8))
    assert denoiser.conditioning.cluster.tolist() == [[1, 0, 0], [0, 0, 1]] and not denoiser.unguided.cluster.any()


def test_a_fit_holds_only_for_its_offsets():
    pipe = with_clusters(make_pipeline())
    before = drawn(pipe)
    assert pipe.tune([4], 8, precision="fp32") and not np.array_equal(drawn(pipe), before)
    untuned = with_clusters(make_pipeline())
    for each in (pipe, untuned):
        each.clusters.offsets.data += 1
    assert np.array_equal(drawn(pipe), drawn(untuned))


@pytest.mark.slow
def test_each_cluster_learns_its_own_pictures(colours, options, tmp_path, monkeypatch):
    monkeypatch.setattr(clustering, "MEAN_SIZE", 60)
    monkeypatch.setattr(guides, "FIRST_STEP", 64)
    pipe = train(quick_config(colours, tmp_path, max_train_steps=150, train_batch_size=16, **options)).pipeline
    assert (pipe.guide.fade, pipe.guide.temperature) == (pytest.approx([397, 597], abs=2), 0.9)
    assert pipe.clusters.sizes.tolist() == pytest.approx([69, 69], abs=1)
    noise = torch.randn(16, 3, 8, 8, generator=seeded())
    redness = []
    for value in pipe.clusters.first_values():
        noise[:, 0, 0, 0] = value
        images = pipe(latents=noise, num_inference_steps=10, **EXACT).images
        redness.append((images[..., 0] > images[..., 2]).mean())
    assert min(redness) < 0.05 and max(redness) > 0.95


def test_a_run_resumes_exactly_without_the_feature_network(clustered_run, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(clustering, "dinov2", None)
    train(quick_config(colours, tmp_path, resume_from_checkpoint=clustered_run / "checkpoint-3"))
    assert_identical(whole_state(tmp_path, 6), whole_state(clustered_run, 6))
    assert_identical(load_file(tmp_path / OFFSETS), load_file(clustered_run / OFFSETS))
    assert load_file(tmp_path / OFFSETS)["offsets"].any(1).all()
    with pytest.raises(InputError, match="cannot resume: clusters is False"):
        train(quick_config(colours, tmp_path, clusters=False, max_train_steps=7, **LATEST))


@pytest.mark.slow
def test_two_processes_do_what_two_passes_do(colours, options, tmp_path):
    shared = options | {"max_train_steps": 3, "mixed_precision": "no"}
    two_processes("-m", "ddpm_hf", "train", *quick_flags(colours, tmp_path / "two", **shared))
    train(quick_config(colours, tmp_path / "one", gradient_accumulation_steps=2, **shared))
    torch.testing.assert_close(*(load_file(tmp_path / run / OFFSETS) for run in ("one", "two")), rtol=0, atol=2e-4)


def test_clusters_lie_within_classes_and_never_give_a_dropped_class_away(colours, options, tmp_path, monkeypatch):
    told, loss = [], DenoisingTask.loss

    def watched(self, network, batch):
        told.append(batch.rows.conditioning)
        fits = batch.shared.eligible(told[-1])[told[-1].cluster.any(1)]
        assert torch.equal(fits, told[-1].cluster[told[-1].cluster.any(1)] @ batch.shared.cluster.T > 0)
        return loss(self, network, batch)

    monkeypatch.setattr(DenoisingTask, "loss", watched)
    config = quick_config(colours, tmp_path, class_conditional=True, label_dropout=0.3, train_batch_size=64, **options)
    clusters = train(config).pipeline.clusters
    labels, cluster = (torch.cat([getattr(each, name) for each in told]) for name in ("labels", "cluster"))
    has_cluster = cluster.any(1)
    assert clusters.classes.tolist() == [0, 0, 1, 1]
    assert torch.equal(clusters.classes[cluster.argmax(1)][has_cluster], labels[has_cluster])
    assert float(has_cluster[labels < 2].float().mean()) == pytest.approx(0.9, abs=0.06)


def test_repeats_of_few_pictures_make_no_cluster(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(clustering, "dinov2", None)
    for number in range(5):
        shutil.copytree(pictures, tmp_path / f"pictures/{number}")
    assert train(quick_config(tmp_path / "pictures", tmp_path / "run", clusters=True)).pipeline.clusters is None
    with pytest.raises(InputError, match="paired picture's condition"):
        train(quick_config(pictures, tmp_path / "paired", clusters=True, condition_from="grey"))


@pytest.mark.warns("Training without clusters")
def test_latents_have_them_by_default_if_the_network_loads(
    colours, small_autoencoder, small_dino, tmp_path, monkeypatch
):
    def has_clusters(name, **options):
        config = quick_config(colours, tmp_path / name, autoencoder=small_autoencoder, max_train_steps=1, **options)
        return train(config).pipeline.clusters is not None

    monkeypatch.setattr(clustering, "SMALL_DINO", small_dino)
    assert (
        has_clusters("default")
        and not has_clusters("off", clusters=False)
        and not has_clusters("paper", recipe="paper")
    )
    monkeypatch.setattr(clustering, "SMALL_DINO", str(tmp_path))
    assert not has_clusters("offline")
    with pytest.raises(InputError, match="To train without clusters"):
        has_clusters("asked", clusters=True)


def test_a_push_has_offsets_and_counts_but_no_features_and_stock_needs_no_label(clustered_run, hub, tmp_path):
    push(clustered_run, "me/clustered")
    assert hub.files["me/clustered"][OFFSETS] == (clustered_run / OFFSETS).read_bytes()
    assert load_file(clustered_run / OFFSETS).keys() == {"offsets", "sizes", "classes"}
    assert not any(b"/tmp" in content for name, content in hub.files["me/clustered"].items() if name.endswith(".json"))
    for location in (clustered_run, "me/clustered"):
        stock = diffusers.DiffusionPipeline.from_pretrained(location)
        assert stock(1, num_inference_steps=2).images[0].size == (8, 8) and stock.unet.class_embedding is None
    assert np.array_equal(drawn(load_pipeline("me/clustered")), drawn(load_pipeline(clustered_run)))
    cli("tune", clustered_run, "--output_dir", tmp_path / "tuned", "--step_counts=4", "--num_images=4")
    assert_identical(load_file(tmp_path / "tuned" / OFFSETS), load_file(clustered_run / OFFSETS))

    changed = load_pipeline(clustered_run)
    changed.clusters.offsets.data += 1
    with pytest.raises(InputError, match="have not been checked"):
        changed.push_to_hub("me/changed")


@pytest.mark.parametrize("classes", [None, ["cat", "dog"]])
def test_the_cards_snippet_gives_our_picture(classes, tmp_path, hub, monkeypatch):
    pipe = with_clusters(
        make_pipeline(classes, num_train_timesteps=1000, beta_end=0.02), classes=(0, 0, len(classes or "") // 2)
    )
    pipe.guide = Guide(randomise(copy.deepcopy(pipe.unet), seed=1), 512, fade=[300, 500], temperature=0.8)
    pipe.save_pretrained(tmp_path / "model")
    push(tmp_path / "model", "me/clustered")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "randn", lambda *shape, randn=torch.randn, **_: randn(1, 3, 8, 8, generator=seeded(1)))
    exec(re.search(r"```python\n(.*?)```", hub.files["me/clustered"]["README.md"].decode(), re.S)[1], scope := {})
    ours = pipe.with_parts(scheduler=scope["pipe"].scheduler)
    expected = ours(1, None, 20, latents=torch.randn(), class_labels=classes and "cat", autoguidance_scale=2.5, **EXACT)
    assert np.abs(np.array(scope["image"]) / 255 - expected.images[0]).max() < 2 / 255


def test_the_guard_finds_a_rare_cluster_that_copies(colours, monkeypatch):
    from support import read

    from ddpm_hf.data.training_set import TrainingSet

    pipe = with_clusters(make_pipeline(), (10_000, 1, 10_000))
    pictures = read(train_data_dir=colours)
    check = CopyCheck(TrainingSet(None, pictures, np.arange(len(pictures)), pictures, np.arange(0)))
    assert not check.measure(pipe).is_copying

    def copy_in_the_rare_cluster(self, denoiser, chain, x, *rest):
        return torch.where(
            denoiser.conditioning.cluster[:, 1].bool().view(-1, 1, 1, 1), pictures.batch(np.arange(1)), x
        )

    monkeypatch.setattr(type(pipe), "_run", copy_in_the_rare_cluster)
    assert check.measure(pipe).is_copying


def test_an_earlier_state_is_exported_with_its_own_offsets(colours, options, tmp_path, monkeypatch):
    monkeypatch.setattr(copy_guard, "LEAST_GAP", 1)
    monkeypatch.setattr(copy_guard, "FIRST_EPOCH", 0)
    verdicts = iter([False, False, False])
    monkeypatch.setattr(CopyCheck, "measure", lambda *_: Verdict(samples=64, is_copying=next(verdicts, True)))
    for steps in (4, 5):
        train(quick_config(colours, tmp_path, max_train_steps=steps, checkpointing_steps=1, **options, **LATEST))
        for name in (WEIGHTS, OFFSETS):
            assert_identical(load_file(tmp_path / name), load_file(tmp_path / "checkpoint-3" / name))


def test_a_fine_tune_finds_its_own_clusters_or_has_none(clustered_run, colours, options, tmp_path):
    base = {"model": None, "pretrained_model_name_or_path": clustered_run, "max_train_steps": 1}
    tuned = train(quick_config(colours / "a", tmp_path / "a", **base, **options)).pipeline
    assert tuned.clusters.sizes.sum() == 70
    assert train(quick_config(colours / "a", tmp_path / "b", **base)).pipeline.info.clusters is None


def test_a_student_keeps_them_and_its_snippet_uses_them(clustered_run, tmp_path, monkeypatch):
    teacher = with_clusters(load_pipeline(clustered_run))
    randomise(teacher.unet)
    teacher.save_pretrained(tmp_path / "teacher")
    config = {"output_dir": tmp_path / "student", "train_batch_size": 2, "eval_batch_size": 2, **LATEST}
    for steps in (1, 2):
        student = distill(tmp_path / "teacher", DistillConfig(max_train_steps=steps, **config)).pipeline
    assert 0 < (student.clusters.offsets - teacher.clusters.offsets).abs().max() < 0.1
    monkeypatch.chdir(tmp_path / "student")
    monkeypatch.setattr(torch, "randn", lambda *shape, randn=torch.randn, **_: randn(1, 3, 8, 8, generator=seeded()))
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "student/README.md").read_text(), re.S)[1], scope := {})
    expected = student(latents=torch.randn(), **EXACT).images[0]
    assert np.abs(np.array(scope["image"]) / 255 - expected).max() < 2 / 255
    student.clusters = None
    assert np.abs(student(latents=torch.randn(), **EXACT).images[0] - expected).max() > 0.05
