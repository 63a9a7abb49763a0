"""A run never hands over its training pictures."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from support import (
    WEIGHTS,
    assert_identical,
    cli,
    contents,
    make_pipeline,
    quick_config,
    refusal,
    seeded,
    steps_of,
    whole_state,
)

from ddpm_hf import (
    DataConfig,
    DDPMPipeline,
    DDPMScheduler,
    EvaluationConfig,
    InputError,
    create_unet,
    evaluate,
    load_pipeline,
    push,
    train,
)
from ddpm_hf.data.sources import given_data, open_source
from ddpm_hf.data.training_set import load_training_set
from ddpm_hf.evaluation import alignment
from ddpm_hf.evaluation.copies import CopyDetector
from ddpm_hf.evaluation.guard import CopyCheck
from ddpm_hf.hub.grids import SampleGrid
from ddpm_hf.images import from_pixels, to_pil
from ddpm_hf.models import augmentation
from ddpm_hf.models.info import Verdict, update_info
from ddpm_hf.models.pairing import Pairing
from ddpm_hf.pipeline.sample import Series
from ddpm_hf.training import copy_guard, recipes
from ddpm_hf.training.denoising import DenoisingTask
from ddpm_hf.training.step import Stepper

LATEST = {"resume_from_checkpoint": "latest"}


def smooth(count, seed):
    return F.interpolate(0.5 * torch.randn(count, 3, 4, 4, generator=seeded(seed)), 16, mode="bilinear")


def jittered(x):
    return x + 0.02 * torch.randn(x.shape, generator=seeded(9))


def textured(count, seed, size=(32, 32)):
    """Like photographs, in that shapes of every size matter equally."""
    generator = seeded(seed)
    layers = [torch.randn(count, 3, side, side, generator=generator) for side in (2, 4, 8, 16)]
    return sum(F.interpolate(0.25 * layer, size, mode="bicubic") for layer in layers).clamp(-1, 1)


def measure(data, samples):
    detector = CopyDetector([lambda indices: data[indices]], np.arange(len(data)))
    return detector.judge(detector.ratios(samples))


def by_pillow(change):
    return lambda x: from_pixels(torch.tensor(np.stack([change(picture) for picture in to_pil(x)])))


CHANGES = {
    "mirrored": lambda x: x.flip(3),
    "flipped": lambda x: x.flip(2),
    "a quarter turn": lambda x: x.rot90(1, (2, 3)),
    "turned by 37 degrees": by_pillow(lambda p: p.resize((48, 48)).rotate(37, Image.BICUBIC).resize((32, 32))),
    "shifted": lambda x: F.pad(x, (5, 0, 0, 3), mode="reflect")[..., 3:, :-5],
    "flipped and shifted": lambda x: F.pad(x.flip(2), (3, 0, 0, 0), mode="reflect")[..., :-3],
    "zoomed": by_pillow(lambda p: p.crop((3, 3, 29, 29)).resize((32, 32))),
    "pale and blurred": by_pillow(lambda p: p.filter(ImageFilter.GaussianBlur(0.8)).point(lambda v: 90 + v // 2)),
}


class TestMeasure:
    @pytest.mark.parametrize("change", CHANGES)
    def test_copies_are_found_in_any_pose(self, change):
        data = textured(300, 0)
        assert measure(data, jittered(CHANGES[change](data[:50]))).share > 0.9

    @pytest.mark.parametrize("size", [(32, 32), (16, 48), (96, 64), (4, 4), (1, 8)], ids=str)
    def test_pictures_of_any_shape(self, size):
        data = textured(60, 0, size)
        assert measure(data, data.flip(3)).is_copying and not measure(data, textured(100, 1, size)).is_copying

    @pytest.mark.parametrize("data", [smooth(100, 0), smooth(2, 0), smooth(1, 0)], ids=len)
    def test_copies_are_found_and_new_pictures_are_not(self, data):
        assert measure(data, jittered(data)).share == 1
        assert not measure(data, smooth(200, 1)).is_copying

    def test_pictures_that_were_saved_twice_hide_no_copies(self):
        data = smooth(50, 0)
        copying = measure(torch.cat([data, data + 0.004]), jittered(data))
        assert (copying.share, copying.is_copying) == (1, True) and copying.chance < 0.03

    def test_a_burst_of_all_but_equal_shots_hides_no_copies(self):
        data = smooth(20, 0)
        burst = data[:1] + 0.005 * torch.randn(100, 3, 16, 16, generator=seeded())
        assert measure(torch.cat([burst, data]), jittered(burst)).share == 1

    @pytest.mark.parametrize("change", ["mirrored", "zoomed"])
    def test_second_shots_of_every_scene_are_no_excuse(self, change):
        scenes = textured(50, 0)
        samples = torch.cat([CHANGES["flipped"](scenes[:10]), textured(90, 1)])
        copying = measure(torch.cat([scenes, CHANGES[change](scenes)]), jittered(samples))
        assert copying.is_copying and copying.share == pytest.approx(0.1, abs=0.02)

    @pytest.mark.parametrize("kind", ["plain", "one pattern at any brightness", "three knobs"])
    @pytest.mark.parametrize("seed", range(3))
    def test_fresh_draws_of_plain_or_repetitive_data_are_not_accused(self, kind, seed):
        knobs = torch.rand(300, 3, generator=seeded(seed)) * 2 - 1
        patterns = smooth(3, 7)
        x = {
            "plain": knobs[:, :, None, None].expand(-1, -1, 16, 16),
            "one pattern at any brightness": patterns[0] + knobs[:, :1, None, None],
            "three knobs": torch.einsum("nk,kchw->nchw", knobs, patterns),
        }[kind]
        assert not measure(x[:100], x[100:]).is_copying

    def test_the_data_is_read_once_and_then_only_where_it_is_needed(self):
        data, reads = textured(8000, 0, (8, 8)), []
        detector = CopyDetector([lambda indices: reads.append(len(indices)) or data[indices]], np.arange(len(data)))
        detector.judge(detector.ratios(data[:16]))
        assert sum(reads) < 1.5 * len(data)
        reads.clear()
        detector.judge(detector.ratios(data[:16]))
        assert sum(reads) < 200

    def test_the_shortlist_finds_what_a_search_of_all_thumbnails_does(self, monkeypatch):
        data = textured(2000, 0, (16, 16))
        parameters = augmentation.draw_parameters(32, 0.4, seeded())
        samples = augmentation.augment(data[:32], parameters) + 0.3 * textured(32, 1, (16, 16))
        detector = CopyDetector([lambda indices: data[indices]], np.arange(len(data)))
        shortlisted = detector.ratios(samples)[:, 0] < 0.75
        monkeypatch.setattr("ddpm_hf.evaluation.copies.SHORTLIST", len(data))
        assert 12 < shortlisted.sum() < 28 and torch.equal(shortlisted, detector.ratios(samples)[:, 0] < 0.75)

    def test_evaluate_searches_every_picture_and_every_random_crop(self, tmp_path):
        wide = textured(40, 0, (16, 32))
        for name, x in {"data": wide, "ends": wide[-8:, :, :, :16].flip(2), "new": textured(50, 1, (16, 16))}.items():
            (tmp_path / name).mkdir()
            for number, picture in enumerate(to_pil(x)):
                picture.save(tmp_path / name / f"{number:02d}.png")
        flags = [tmp_path / "data", "--metrics=copies", "--resolution=16", "--no-center_crop", "--num_real_images=4"]
        ends, new = (cli("evaluate", tmp_path / name, *flags)["copies"] for name in ("ends", "new"))
        assert (ends["value"], ends["real_count"], new["value"]) == (1, 40, 0)


class TestCheck:
    """Stand-in samplers, so that what a model draws is known."""

    def check(self, monkeypatch, pipe, draw, x):
        def samples(series, numbers):
            labels = [series.labels[number % len(series.labels)] if series.labels else None for number in numbers]
            return torch.stack([draw(number, label, series.conditions) for number, label in zip(numbers, labels)])

        monkeypatch.setattr(Series, "samples", samples)
        source = open_source(DataConfig(), given=given_data(x.clamp(-1, 1)))
        return CopyCheck(load_training_set(source, DataConfig(), x.shape[2:], 3, False)).measure(pipe)

    @pytest.mark.parametrize("copied", [299, None, "none"])
    def test_one_class_among_hundreds_is_caught(self, copied, monkeypatch):
        data, new = textured(30, 0, (16, 16)), textured(1000, 1, (16, 16))
        pipe = make_pipeline([f"class {row}" for row in range(300)])
        update_info(pipe.unet, no_class_trained=True)
        copying = self.check(monkeypatch, pipe, lambda at, label, _: data[0] if label == copied else new[at], data)
        assert copying.is_copying == (copied != "none")

    @pytest.mark.parametrize(("every", "samples", "is_copying"), [(1000, 64, False), (10, 256, True), (2, 64, True)])
    def test_a_doubt_gets_more_samples(self, every, samples, is_copying, pipe, monkeypatch):
        data, new = textured(30, 0), textured(256, 1)
        copying = self.check(monkeypatch, pipe, lambda at, *_: data[0] if at % every == every - 1 else new[at], data)
        assert (copying.samples, copying.is_copying) == (samples, is_copying)

    @pytest.mark.parametrize("count", [3, 40])
    @pytest.mark.parametrize("kind", ["follows", "ignores", "copies from a blank"])
    def test_a_paired_model_may_follow_its_condition(self, kind, count, pipe, monkeypatch):
        data = textured(count, 0)
        data = (data + data.flip(2, 3)) / 2  # so that a turned condition is still a training one
        update_info(pipe.unet, pairing=Pairing("downscale2", 3, True))

        def draw(number, label, conditions):
            condition = conditions[number % len(conditions)]
            is_copy = kind == "ignores" or (kind == "copies from a blank" and not condition.any())
            return data[number % count] if is_copy else F.interpolate(condition[None], 32, mode="bicubic")[0]

        assert self.check(monkeypatch, pipe, draw, data).is_copying == (kind != "follows")


class TestAugmentation:
    x = torch.randn(1, 3, 8, 8, generator=seeded())

    def changed(self, x=x, **values):
        names = ["mirror", "flip", "zoom", "cos", "sin", "right", "down", "brightness", "hue_cos", "hue_sin"]
        return augmentation.augment(x, torch.tensor([[float(values.get(name, 0)) for name in names]]))

    def test_each_parameter_is_its_transformation(self):
        x = self.x
        for values, expected in [
            ({"mirror": 1}, x.flip(3)),
            ({"flip": 1}, x.flip(2)),
            ({"cos": -1, "sin": 1}, x.rot90(1, (2, 3))),
            ({"brightness": 1}, x + augmentation.BRIGHTNESS_SPREAD),
            ({"hue_cos": -1.5, "hue_sin": 3**0.5 / 2}, x.roll(1, 1)),
        ]:
            torch.testing.assert_close(self.changed(**values), expected)
        torch.testing.assert_close(self.changed(right=1)[..., :-1], x[..., 1:])

    def test_a_wide_picture_turns_without_being_stretched(self):
        wide = torch.randn(1, 1, 8, 16, generator=seeded())
        torch.testing.assert_close(self.changed(wide, cos=-1, sin=1)[..., 4:12], wide[..., 4:12].rot90(1, (2, 3)))

    def test_zero_parameters_change_no_bit(self):
        x = smooth(200, 0)
        parameters = augmentation.draw_parameters(200, 0.1, seeded())
        is_plain = ~parameters.any(1)
        assert float(is_plain.float().mean()) == pytest.approx(0.9**7, abs=0.1)
        assert torch.equal(augmentation.augment(x, parameters)[is_plain], x[is_plain])

    @pytest.mark.parametrize("network", [{}, {"act_fn": "mish"}], ids=["rewritten", "stock"])
    @pytest.mark.slow
    def test_none_of_it_shows_in_samples(self, network, tmp_path, monkeypatch):
        """Red above and blue below, which flips, turns and tints would all mix up."""
        from ddpm_hf import create_unet

        monkeypatch.setattr(augmentation, "chance_after", lambda epochs: 0.2)
        picture = np.zeros((1, 8, 8, 3), np.uint8)
        picture[:, :4, :, 0] = picture[:, 4:, :, 2] = 255
        torch.manual_seed(0)
        unet = create_unet("tiny", 8, block_out_channels=(32, 32), **network)
        options = {"model": None, "max_train_steps": 150, "train_batch_size": 16, "allow_copies": True}
        train(quick_config(None, tmp_path, augment=True, **options), picture, unet)
        samples = load_pipeline(tmp_path)(32, seeded(), 10, "np").images
        assert (np.abs(samples - picture / 255).mean((1, 2, 3)) < 0.15).mean() > 0.9
        assert load_pipeline(tmp_path).unet.state_dict().keys() == unet.state_dict().keys()

    def test_it_follows_the_epochs_and_keeps_the_stable_target_unbiased(self, pictures, tmp_path, monkeypatch):
        monkeypatch.setattr(augmentation, "FIRST_EPOCH", 1)
        seen, loss = [], DenoisingTask.loss

        def watched(self, network, batch):
            is_augmented = batch.rows.conditioning.augmentation.any(1)
            assert torch.equal(batch.shared.eligible(batch.rows.conditioning).any(1), ~is_augmented)
            seen.append((int(is_augmented.sum()), self.network.unet.mid_block.resnets[0].dropout.p))
            return loss(self, network, batch)

        monkeypatch.setattr(DenoisingTask, "loss", watched)
        for name, steps in (("whole", 44), ("run", 9), ("run", 44)):
            train(quick_config(pictures, tmp_path / name, max_train_steps=steps, **LATEST))
        assert seen[:3] == [(0, 0)] * 3 and seen[-1][0] > 4 and seen[-1][1] == 0.05
        assert_identical(whole_state(tmp_path / "run", 44), whole_state(tmp_path / "whole", 44))
        assert load_pipeline(tmp_path / "run").unet.config.dropout == 0

    def test_pictures_that_are_seldom_seen_train_as_they_would_without_it(self, finished_run, pictures, tmp_path):
        train(quick_config(pictures, tmp_path, augment=False))
        assert (tmp_path / WEIGHTS).read_bytes() == (finished_run / WEIGHTS).read_bytes()


class TestGuard:
    @pytest.fixture
    def copies_from_step_4(self, monkeypatch):
        """Checks fall on steps 1, 2, 3, 4, 5, 7, 9 and so on."""
        monkeypatch.setattr(copy_guard, "LEAST_GAP", 1)
        monkeypatch.setattr(copy_guard, "FIRST_EPOCH", 0.1)

        steps, step = [0], Stepper.step
        monkeypatch.setattr(Stepper, "step", lambda self, *at: steps.append(at[0]) or step(self, *at))

        def measure(self, pipeline, count):
            return Verdict(0.5 * (steps[-1] >= 4), 0.0, count, steps[-1] >= 4)

        monkeypatch.setattr(CopyCheck, "measure", measure)

    def test_the_export_is_the_last_state_that_did_not_copy(self, copies_from_step_4, pictures, tmp_path, hub):
        for name, steps in (("whole", 8), ("run", 6), ("run", 8)):
            config = quick_config(pictures, tmp_path / name, max_train_steps=steps, checkpointing_steps=3, **LATEST)
            assert train(config).steps == steps and steps_of(tmp_path / name) == 3
        run = tmp_path / "run"
        assert (run / WEIGHTS).read_bytes() == (tmp_path / "whole/checkpoint-3" / WEIGHTS).read_bytes()
        card = (run / "README.md").read_text()
        assert "went on to step 8" in card and "| Copies | 0.0% of 64 samples at step 3" in card
        before = contents(run)
        assert train(config).already_finished and contents(run) == before
        assert push(run, "me/kept") == "me/kept"
        with pytest.raises(InputError, match="allow_copies=True"):
            push(run / "checkpoint-8", "me/last")
        assert "me/last" not in hub.files
        train(quick_config(pictures, run, max_train_steps=8, allow_copies=True, **LATEST))
        assert steps_of(run) == 8 and "This model copies" in (run / "README.md").read_text()

    def test_a_run_of_default_length_stops_and_is_then_finished(self, copies_from_step_4, pictures, tmp_path):
        config = quick_config(pictures, tmp_path, max_train_steps=None, **LATEST)
        assert (train(config).steps, steps_of(tmp_path), train(config).already_finished) == (5, 3, True)

    def test_a_real_overfit_is_caught_and_not_published(self, tmp_path, hub, capsys):
        data = np.kron(np.random.default_rng(0).integers(2, size=(3, 2, 2, 3)), np.full((1, 4, 4, 1), 255)).astype("u1")
        train(quick_config(None, tmp_path / "run", max_train_steps=100, allow_copies=True), data)
        assert "--allow_copies" in refusal(capsys, "push", tmp_path / "run", "--hub_model_id", "me/run")
        assert not hub.files
        cli("push", tmp_path / "run", "--hub_model_id", "me/run", "--allow_copies")
        assert b"This model copies" in hub.files["me/run"]["README.md"] and "samples.png" not in hub.files["me/run"]
        score = evaluate(tmp_path / "run", EvaluationConfig(metrics="copies", num_images=16), data)["copies"]
        assert score["value"] > 0.5 and score["is_copying"]

    def test_a_picture_that_is_in_the_data_many_times_hides_no_copies(self, tmp_path, monkeypatch):
        data = ((smooth(4, 0).clamp(-1, 1) + 1) * 127.5).byte()
        shares = []

        def measure(self, pipeline, count):
            shares.append(self.detector.judge(self.detector.ratios(jittered(data[:1] / 127.5 - 1))).share)
            return Verdict(0.0, 0.0, count, False)

        monkeypatch.setattr(CopyCheck, "measure", measure)
        train(quick_config(None, tmp_path, max_train_steps=1), data[[0] * 20 + [1, 2, 3]])
        assert shares == [1]

    def test_a_grid_is_redrawn_where_it_holds_a_copy(self, pipe):
        grid = SampleGrid(pipe, 4, 2)
        first = grid.samples.clone()
        assert grid.image_without(SimpleNamespace(is_copy=lambda _, x: (x == first[2]).flatten(1).all(1)))
        assert [torch.equal(*pair) for pair in zip(grid.samples, first)] == [True, True, False, True]
        assert grid.image_without(SimpleNamespace(is_copy=lambda _, x: torch.ones(len(x), dtype=torch.bool))) is None


@pytest.mark.parametrize(
    ("pictures", "device", "steps"), [(100, "cpu", 10_000), (20, "cpu", 2500), (1000, "cuda", 15_625)]
)
def test_the_default_length_follows_the_data(pictures, device, steps):
    config = quick_config("photos", "run", train_batch_size=None, processes=1, gradient_accumulation_steps=1)
    pipe = DDPMPipeline(create_unet("tiny"), DDPMScheduler())
    assert recipes.training_recipe(config, pipe, pictures, torch.device(device))["max_train_steps"] == steps


def test_a_run_tells_how_it_is_going_in_plain_lines(tmp_path, capsys, monkeypatch):
    from support import quick_flags, write_pictures

    monkeypatch.setattr("ddpm_hf.runtime.progress.LINE_SECONDS", 0.01)
    data = write_pictures(tmp_path / "data", 100)
    cli("train", *quick_flags(data, tmp_path / "a", max_train_steps=12, checkpointing_steps=6))
    text = capsys.readouterr().err
    for told in ("Step 0: held-out loss", "Training: ", "checkpoint-6", "new preview"):
        assert told in text
    size = sum(path.stat().st_size for path in (tmp_path / "a/checkpoint-12").rglob("*")) / 1e6
    assert 1 / 1.5 < int(re.search(r"checkpoints grow to about (\d+) MB", text)[1]) / size < 1.5
    assert "is not copying" in text and "\r" not in text and "\x1b" not in text
    assert json.loads((tmp_path / "a/log.jsonl").read_text().splitlines()[0]).keys() == {"step", "held_out_loss"}
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert cli("figure", "loss", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "loss.png")["files"]


def test_alignment_copes_with_huge_values_that_leave_a_direction_open():
    stripes = 1e4 * torch.randn(64, 4, 1, 1, generator=seeded()) * torch.arange(4.0).add(torch.arange(4.0)[:, None])
    for x in (stripes, stripes[:, :, :2, :2]):
        assert alignment.refine(x, x, torch.eye(3).expand(64, 3, 3)).isfinite().all()
