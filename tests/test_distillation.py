"""Students of a few steps."""

import copy
import re
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from support import assert_identical, cli, make_pipeline, quick_config, randomise, refusal, seeded, whole_state

from ddpm_hf import DistillConfig, InputError, distill, load_pipeline, push, train
from ddpm_hf.diffusion import Diffusion
from ddpm_hf.models.guide import Guide
from ddpm_hf.models.info import update_training
from ddpm_hf.samplers import Denoiser
from ddpm_hf.training import distillation
from ddpm_hf.training import student as students
from ddpm_hf.training.distillation import Matching

LATEST = {"resume_from_checkpoint": "latest"}
EXACT = {"output_type": "np", "precision": "fp32"}


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(distillation, "POOL_BATCHES", 2)
    monkeypatch.setattr(distillation, "REUSES", 2)


def quick(teacher, folder, **options):
    defaults = {"max_train_steps": 2, "train_batch_size": 2, "eval_batch_size": 2}
    distill(teacher, DistillConfig(output_dir=folder, **defaults | options))
    return load_pipeline(folder)


@pytest.fixture(scope="module")
def student_run(finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    cli("distill", finished_run, "--output_dir", folder, "--max_train_steps=2", "--train_batch_size=2")
    return folder


@pytest.mark.parametrize("prediction_type", ["v_prediction", "epsilon"])
@pytest.mark.parametrize("count", range(1, 9))
def test_stock_ddim_takes_the_students_steps_at_any_usual_count(count, prediction_type):
    """With a stand-in network whose output depends on the state and on the block alone."""
    teacher = make_pipeline(num_train_timesteps=1000, beta_end=0.02, prediction_type=prediction_type)
    levels = students.teacher_levels(teacher.diffusion, count)
    scheduler, block = students.new_student(teacher, levels).scheduler, students.blocks(count)
    start = torch.randn(1, 1, 2, 2, generator=seeded(), dtype=torch.float64)
    expected, diffusion = start, teacher.diffusion
    for index, (t, t_next) in enumerate(zip(levels, [*levels[1:], -1])):
        x0 = diffusion.predict(torch.sin(expected + index), expected, t).x0
        expected = diffusion.ddim_step(x0, expected, t, t_next)
    for steps in (count, 20, 50, 100, 1000):
        scheduler.set_timesteps(steps)
        x = start
        for t in scheduler.timesteps:
            x = scheduler.step(torch.sin(x + block[t]), t, x).prev_sample
        assert (x - expected).abs().max() < 0.5 / 127.5, steps


def test_a_new_student_has_its_teachers_function_at_its_levels():
    teacher = make_pipeline(["cat", "dog"], variance_type="learned_range")
    levels = students.teacher_levels(teacher.diffusion, 3)
    student, x, labels = students.new_student(teacher, levels), torch.randn(3, 3, 8, 8), torch.arange(3)
    ours = student.unet(x, torch.tensor(students.stock_timesteps(3)), labels).sample
    torch.testing.assert_close(ours, teacher.unet(x, torch.tensor(levels), labels).sample[:, :3])


def test_stock_gives_our_pictures_in_three_steps_and_in_a_bare_call(tmp_path, pipe, hub):
    pipe.save_pretrained(tmp_path / "teacher")
    student, calls = quick(tmp_path / "teacher", tmp_path / "student"), []
    ours = student(1, seeded(), callback_on_step_end=lambda *step: calls.append(step) and None, **EXACT).images
    assert len(calls) == 3 and student.network().rewritten
    stock = diffusers.DiffusionPipeline.from_pretrained(push(tmp_path / "student", "me/student"))
    assert type(stock).__module__.startswith("diffusers")
    for steps in ({"num_inference_steps": 3}, {}):
        np.testing.assert_allclose(stock(1, seeded(), output_type="np", **steps).images, ours, atol=0.5 / 255)


@pytest.mark.slow
def test_the_student_comes_nearer_to_its_guided_teacher(tmp_path):
    teacher = make_pipeline(["cat", "dog"])
    teacher.save_pretrained(tmp_path / "teacher")
    options = {"num_inference_steps": 2, "guidance_scale": 3.0, "train_batch_size": 16}
    untrained = quick(tmp_path / "teacher", tmp_path / "a", learning_rate=0.0, **options)
    trained = quick(tmp_path / "teacher", tmp_path / "b", max_train_steps=60, learning_rate=0.01, **options)
    job = {"class_labels": ["cat", "dog"] * 8, **EXACT}
    guided, plain = (teacher(16, seeded(), 12, guidance_scale=scale, **job).images for scale in (3, 1))
    before, after = (pipe(16, seeded(), **job).images for pipe in (untrained, trained))
    assert np.abs(after - guided).mean() < min(0.8 * np.abs(before - guided).mean(), np.abs(after - plain).mean())


def test_a_resume_is_exact_and_refuses_another_lesson(finished_run, pictures, tmp_path):
    options = {"lr_scheduler": "constant", **LATEST}
    for name, steps in (("whole", 6), ("run", 3), ("run", 6)):
        quick(finished_run, tmp_path / name, max_train_steps=steps, **options)
    assert_identical(whole_state(tmp_path / "run", 6), whole_state(tmp_path / "whole", 6))
    for teacher, change, cause in [
        (finished_run / "checkpoint-3", {}, "teacher"),
        (finished_run, {"num_inference_steps": 2}, "num_inference_steps is 2"),
    ]:
        with pytest.raises(InputError, match=cause):
            quick(teacher, tmp_path / "run", max_train_steps=7, **options, **change)
    with pytest.raises(InputError, match="of a distillation"):
        train(quick_config(pictures, tmp_path / "run", **LATEST))
    with pytest.raises(InputError, match="would be replaced"):
        quick(finished_run, finished_run, overwrite_output_dir=True)


def test_what_a_student_cannot_do_is_refused_by_name(student_run, pictures, tmp_path, capsys):
    out = ["--output_dir", tmp_path / "out"]
    assert cli("sample", student_run, "--num_images=1", *out)["steps"] == 3
    out = ["--output_dir", tmp_path / "none"]
    for words, cause in [
        (["evaluate", student_run, pictures, "--metrics=bpd"], "likelihood"),
        (["tune", student_run, *out], "tuned"),
        (["train", pictures, "--pretrained_model_name_or_path", student_run, *out], "fine-tuned"),
        (["distill", student_run, *out], "another student"),
        (["sample", student_run, "--image", pictures / "cat/000.png", *out], "start from an image"),
        (["sample", student_run, "--guidance_scale=2", *out], "guided"),
        (["figure", "progressive", student_run, "--output", tmp_path / "figure.png"], "diffusion model"),
    ]:
        assert re.search(f"distilled student cannot .*{cause}", refusal(capsys, *words))


def test_the_card_keeps_the_teachers_name_licence_credit_and_copying(pictures, hub, tmp_path):
    train(quick_config(pictures, tmp_path / "teacher", license="mit", data_credit="Our class of 2026"))
    push(tmp_path / "teacher", "me/teacher")
    quick("me/teacher", tmp_path / "student")
    card = (tmp_path / "student/README.md").read_text()
    for kept in (
        "base_model: me/teacher",
        "license: mit",
        "Our class of 2026",
        "of the teacher's samples",
        "in 3 steps",
    ):
        assert kept in card
    teacher = load_pipeline(tmp_path / "teacher")
    update_training(teacher.unet, copies=replace(teacher.info.history.copies, share=0.5, is_copying=True))
    teacher.save_pretrained(tmp_path / "copier")
    quick(tmp_path / "copier", tmp_path / "copy")
    with pytest.raises(InputError, match="allow_copies"):
        push(tmp_path / "copy", "me/copy")
    assert not (tmp_path / "copy/samples.png").exists()


@pytest.mark.parametrize("kind", ["mu", "latent"])
def test_other_teachers(kind, pictures, small_autoencoder, tmp_path, monkeypatch):
    options = {"prediction_type": "mu"} if kind == "mu" else {"autoencoder": small_autoencoder}
    train(quick_config(pictures, tmp_path / "teacher", max_train_steps=1, **options))
    quick(tmp_path / "teacher", tmp_path / "student", num_inference_steps=1)
    monkeypatch.chdir(tmp_path / "student")
    snippet = re.search(r"```python\n(.*?)```", (tmp_path / "student/README.md").read_text(), re.S)[1]
    exec(snippet, scope := {})
    assert "ddpm_hf" not in snippet and scope["image"].size == (8, 8)


def test_a_student_bakes_in_its_teachers_guide(tmp_path):
    teacher = make_pipeline()
    teacher.guide = Guide(randomise(copy.deepcopy(teacher.unet), seed=1), 512)
    teacher.save_pretrained(tmp_path / "teacher")
    options = {"num_inference_steps": 2, "train_batch_size": 16, "max_train_steps": 20, "learning_rate": 0.01}
    student = quick(tmp_path / "teacher", tmp_path / "student", **options)
    guided, plain = (teacher(16, seeded(), 12, autoguidance_scale=scale, **EXACT).images for scale in (None, 1))
    ours = student(16, seeded(), **EXACT).images
    assert student.guide is None and np.abs(ours - guided).mean() < np.abs(ours - plain).mean()
    with pytest.raises(InputError, match="autoguidance_scale is 1"):
        quick(tmp_path / "teacher", tmp_path / "student", autoguidance_scale=1, **LATEST)


def test_matching_pulls_a_gaussian_student_towards_a_gaussian_teacher(pipe):
    """With exact denoisers of N(mean, s²), the estimates differ by (1 - ᾱ) / (ᾱ s² + 1 - ᾱ) of the means' gap."""
    diffusion = Diffusion(pipe.diffusion.betas, "sample")
    matching = Matching(pipe, diffusion, torch.float32)
    matching.teacher_diffusion = diffusion
    t = matching.timesteps(8)
    alpha_bar = diffusion.alpha_bar(t).view(-1, 1, 1, 1).float()
    share = (1 - alpha_bar) / (alpha_bar * 0.25 + 1 - alpha_bar)

    def exact(mean):
        return lambda x_t, *_: share * mean + (1 - share) * x_t / alpha_bar.sqrt()

    critic_mean = torch.tensor(0.3, requires_grad=True)
    matching.critic = exact(critic_mean)
    x0 = (0.3 + 0.5 * torch.randn(8, 3, 8, 8, generator=seeded())).requires_grad_()
    noise = torch.randn(x0.shape, generator=seeded(1))
    matching.loss(x0, t, noise, Denoiser(exact(-0.1))).backward()
    x_t = diffusion.q_sample(x0.detach(), t, noise)
    size = (x0 - exact(-0.1)(x_t)).abs().mean((1, 2, 3), keepdim=True)
    torch.testing.assert_close(x0.grad * x0.numel(), (0.4 * share / size).expand_as(x0), rtol=1e-3, atol=1e-4)
    critic_gradient = 2 * ((exact(0.3)(x_t) - x0) * share / (1 - alpha_bar)).mean()
    torch.testing.assert_close(critic_mean.grad, critic_gradient, rtol=1e-3, atol=1e-5)
