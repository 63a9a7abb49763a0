import copy
import json

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, make_pipeline, python, quick_config, random_pixels, seeded

from ddpm_hf import DDPMPipeline, DDPMScheduler, EvaluationConfig, InputError, evaluate, load_pipeline, train
from ddpm_hf.errors import RunError
from ddpm_hf.models.classes import label_rows
from ddpm_hf.models.info import update_info
from ddpm_hf.samplers import Denoiser

EXACT = {"output_type": "np", "precision": "fp32"}


def stock_of(pipe, scheduler=diffusers.DDPMScheduler):
    stock = diffusers.DDPMPipeline(pipe.unet, scheduler.from_config(pipe.scheduler.config))
    stock.set_progress_bar_config(disable=True)
    return stock


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variance_type": "fixed_large", "prediction_type": "epsilon"},
        {"variance_type": "learned_range"},
        {"prediction_type": "sample"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("steps", "sampler"), [(50, None), (10, "ddpm")])
def test_chain_is_stocks(options, steps, sampler):
    pipe = make_pipeline(**options)
    ours = pipe(2, seeded(), steps, sampler=sampler, **EXACT).images
    np.testing.assert_allclose(ours, stock_of(pipe)(2, seeded(), steps, "np").images, atol=0.5 / 255)


@pytest.mark.pretrained
def test_public_checkpoint_samples_as_in_stock(public_pipe):
    ours = public_pipe(1, seeded(), 25, sampler="ddpm", **EXACT).images
    np.testing.assert_allclose(ours, stock_of(public_pipe)(1, seeded(), 25, "np").images, atol=0.5 / 255)


@pytest.mark.pretrained
def test_twenty_steps_and_nothing_else_give_a_clean_picture(public_pipe):
    def roughness(**options):
        return np.abs(np.diff(public_pipe(2, seeded(), 20, "np", **options).images, axis=2)).mean()

    assert roughness() < 0.07 < roughness(sampler="ddpm")


def test_ddim_is_stocks(pipe):
    stock = diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)(2, seeded(), num_inference_steps=10, output_type="np")
    np.testing.assert_allclose(pipe(2, seeded(), 10, sampler="ddim", **EXACT).images, stock.images, atol=1e-3)


def test_another_scheduler_is_used_as_it_is(pipe):
    stock = stock_of(pipe, diffusers.DPMSolverMultistepScheduler)
    pipe.scheduler = copy.deepcopy(stock.scheduler)
    np.testing.assert_allclose(pipe(2, seeded(), 8, **EXACT).images, stock(2, seeded(), 8, "np").images, atol=1e-3)


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "fast"])
def test_a_picture_depends_on_its_seed_and_not_its_batch(pipe, sampler):
    together = pipe(3, [seeded(i) for i in range(3)], 5, sampler=sampler, **EXACT).images
    np.testing.assert_allclose(together[2:], pipe(1, seeded(2), 5, sampler=sampler, **EXACT).images, atol=1e-4)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_output_types_agree(channels, mode):
    pipe = make_pipeline(channels=channels)
    pil, array, tensor = (pipe(1, seeded(), 2, kind, False)[0] for kind in ("pil", "np", "pt"))
    assert pil[0].mode == mode and array.dtype == np.float32
    np.testing.assert_array_equal(array, tensor.permute(0, 2, 3, 1))
    np.testing.assert_array_equal(np.atleast_3d(pil[0]), (array[0] * 255).round())


def test_latents_and_callback(pipe):
    latents, seen = torch.randn(2, 3, 8, 8, generator=seeded()), []
    np.testing.assert_array_equal(
        pipe(latents=latents, num_inference_steps=4, **EXACT).images, pipe(2, seeded(), 4, **EXACT).images
    )

    def blank(pipeline, index, t, tensors):
        seen.append(index)
        pipeline._interrupt = index == 2
        return {"latents": tensors["latents"] * 0}

    assert (pipe(num_inference_steps=5, callback_on_step_end=blank, **EXACT).images == 0.5).all()
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_and_arithmetic(pipe, dtype):
    expected = pipe(2, seeded(), 4, **EXACT).images
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    assert np.abs(pipe(2, seeded(), 4, "np", precision=name).images - expected).mean() < 0.02
    pipe.unet.to(dtype)
    assert np.abs(pipe(2, seeded(), 4, "np").images - expected).mean() < 0.02


def test_offloaded_weights(pipe):
    from accelerate import cpu_offload

    expected = pipe(1, seeded(), 3, **EXACT).images
    cpu_offload(pipe.unet, torch.device("cpu"))
    np.testing.assert_allclose(pipe(1, seeded(), 3, **EXACT).images, expected, atol=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"sampler": "euler"},
        {"precision": "int8"},
        {"output_type": "latent"},
        {"batch_size": 0},
        {"num_inference_steps": 51},
        {"latents": torch.zeros(1, 3, 4, 4)},
        {"generator": [seeded()] * 2},
        {"class_labels": 1},
        {"guidance_scale": 2},
        {"strength": 0.5},
        {"mask_image": np.ones((8, 8))},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_nonsense_is_refused_by_name(pipe, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        pipe(**arguments)


def test_broken_weights_give_an_error_and_no_black_picture(pipe):
    pipe.unet.conv_in.bias.data.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        pipe(num_inference_steps=2)


def test_saves_as_stock_with_no_path_and_no_pickle(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "first")
    again = DDPMPipeline.from_pretrained(tmp_path / "first")
    assert type(again.scheduler) is DDPMScheduler and len(again.scheduler) == 50
    again.save_pretrained(tmp_path / "second")
    assert json.loads((tmp_path / "second/model_index.json").read_text())["scheduler"] == ["diffusers", "DDPMScheduler"]
    assert not any(str(tmp_path) in file.read_text() for file in tmp_path.rglob("*.json"))
    with pytest.raises(InputError, match="pickle"):
        pipe.save_pretrained(tmp_path / "third", safe_serialization=False)
    (tmp_path / "first/unet/diffusion_pytorch_model.safetensors").rename(
        tmp_path / "first/unet/diffusion_pytorch_model.bin"
    )
    with pytest.raises(OSError, match="use_safetensors=False"):
        DDPMPipeline.from_pretrained(tmp_path / "first")


@pytest.mark.slow
def test_imports_stay_light():
    python(
        "-c",
        (
            "import sys, ddpm_hf.cli; ddpm_hf.cli.build_parser(); assert 'torch' not in sys.modules\n"
            "from ddpm_hf import DDPMPipeline, DDPMScheduler, create_unet\n"
            "assert not {'datasets', 'matplotlib', 'torch_fidelity'} & set(sys.modules)"
        ),
        cwd=ROOT,
    )


class TestClasses:
    def test_by_name_by_number_and_without(self):
        pipe = make_pipeline(["cat", "dog"])
        cat, dog, by_number, neither = (
            pipe(1, seeded(), 3, class_labels=label, **EXACT).images for label in ("cat", "dog", 1, None)
        )
        assert np.array_equal(dog, by_number) and not np.allclose(cat, dog) and not np.allclose(cat, neither)
        np.testing.assert_allclose(
            pipe(1, seeded(), 3, class_labels="cat", guidance_scale=0, **EXACT).images, neither, atol=1e-4
        )
        assert len(pipe(num_inference_steps=1, class_labels=torch.tensor([0, 1, 1])).images) == 3
        for unknown in ("cow", 2):
            with pytest.raises(InputError, match="cat, dog"):
                pipe(class_labels=unknown)

    def test_guidance_is_ho_and_salimans(self):
        pipe, x = make_pipeline(["cat", "dog"]), torch.randn(1, 3, 8, 8, generator=seeded())
        labelled, unlabelled = (pipe.unet(x, 7, torch.tensor([row])).sample for row in (1, 2))
        guided = pipe.denoiser(1, "fp32", "dog", 3.0)(x, 7)
        torch.testing.assert_close(guided, unlabelled + 3 * (labelled - unlabelled), atol=1e-4, rtol=0)


class TestEditing:
    pixels = random_pixels()
    picture = Image.fromarray(pixels)

    def test_strength_runs_from_the_input_to_a_fresh_sample(self, pipe):
        def edited(strength):
            return np.asarray(pipe(1, seeded(), 20, image=self.picture, strength=strength).images[0]).astype(int)

        assert np.array_equal(edited(0), self.pixels)
        assert np.array_equal(edited(1), pipe(1, seeded(), 20).images[0])
        assert np.abs(edited(0.05) - self.pixels).mean() < np.abs(edited(0.5) - self.pixels).mean()

    @pytest.mark.parametrize("sampler", [None, "ddpm", "ddim"])
    def test_only_white_is_repainted(self, pipe, sampler):
        mask = np.zeros((8, 8), bool)
        mask[:, :3] = True
        result = np.asarray(
            pipe(2, seeded(), 4, image=self.picture, mask_image=Image.fromarray(mask), sampler=sampler).images[1]
        )
        assert np.array_equal(result[~mask], self.pixels[~mask]) and (result[mask] != self.pixels[mask]).mean() > 0.9
        floats = np.random.default_rng(0).random((8, 8, 3), np.float32)
        result = pipe(1, seeded(), 4, "np", image=floats, mask_image=mask, sampler=sampler).images[0]
        assert np.array_equal(result[~mask], floats[~mask])

    def test_the_new_pixels_follow_the_kept_ones(self):
        """The exact denoiser for pictures that are all dark or all bright."""
        diffusion = DDPMScheduler(100, beta_end=0.2, prediction_type="sample").diffusion

        def network(x, t, conditioning):
            signal, noise = map(float, diffusion.scales(t))
            return 0.5 * torch.tanh(0.5 * signal / noise**2 * x.sum((1, 2, 3), keepdim=True)).expand_as(x)

        pipe = make_pipeline(num_train_timesteps=100, beta_end=0.2, prediction_type="sample")
        pipe.denoiser = lambda *arguments: Denoiser(network)
        mask = np.tri(8, k=-4)
        for shade in (0.25, 0.75):
            result = pipe(16, seeded(), 50, "np", image=np.full((8, 8, 3), shade), mask_image=mask).images
            assert np.abs(result - shade).max() < 0.05

    def test_resampling_walks_each_stretch_again(self, pipe):
        seen = []
        pipe(
            num_inference_steps=2,
            image=self.picture,
            mask_image=np.ones((8, 8)),
            resamples=3,
            callback_on_step_end=lambda pipeline, index, t, tensors: seen.append(int(t)),
        )
        assert seen == [25, 25, 25, 0, 0, 0]

    def test_mask_fits_the_picture_or_the_model(self, pipe):
        large = self.picture.resize((24, 16))
        for size in ((24, 16), (8, 8)):
            assert pipe(num_inference_steps=1, image=large, mask_image=Image.new("L", size), own_size=False).images[
                0
            ].size == (8, 8)
        with pytest.raises(InputError, match="mask_image is 5x6"):
            pipe(image=large, mask_image=Image.new("L", (6, 5)))


class TestClassLabels:
    def row(self, names, label):
        return int(label_rows(make_pipeline(names).unet, label, 1))

    @pytest.mark.parametrize(
        ("names", "number", "row"),
        [(["1", "2", "3"], 1, 0), (["0", "1", "10", "2"], 2, 3), (["007", "008"], 8, 1), (["cat", "dog"], 1, 1)],
    )
    def test_a_number_and_its_text_are_one_class(self, names, number, row):
        assert self.row(names, number) == self.row(names, str(number)) == self.row(names, torch.tensor(number)) == row

    @pytest.mark.parametrize(
        ("names", "label"), [(["1", "2", "3"], 0), (["crane", "crane"], "crane"), (["01", "001"], 1)]
    )
    def test_what_is_ambiguous_is_refused(self, names, label):
        with pytest.raises(InputError, match="ambiguous|named by numbers"):
            self.row(names, label)

    def test_names_match_across_unicode_forms(self):
        assert self.row(["a", "caf\u00e9"], "cafe\u0301") == self.row(["a", "cafe\u0301"], "caf\u00e9") == 1

    @pytest.mark.parametrize("is_recorded", [True, False])
    def test_a_row_that_never_trained_is_not_used(self, is_recorded, pictures, tmp_path):
        train(quick_config(pictures, tmp_path, class_conditional=True, label_dropout=0.0))
        pipe = load_pipeline(tmp_path)
        if not is_recorded:
            update_info(pipe.unet, no_class_trained=None)
        with pytest.raises(InputError, match="label_dropout"):
            pipe(class_labels="cat", guidance_scale=2)
        with pytest.raises(InputError, match="needs class_labels"):
            pipe(num_inference_steps=2)
        score = evaluate(pipe, EvaluationConfig(train_data_dir=pictures, metrics="bpd", num_images=2))["bpd"]
        given = pipe.bits_per_dim([pictures / "cat/000.png", pictures / "dog/009.png"], class_labels=["cat", "dog"])
        assert score["conditional"] and score["value"] == pytest.approx(given.bpd, rel=1e-4)


def test_a_barely_trained_epsilon_model_gives_no_confetti(tmp_path):
    for shade in (90, 160):
        Image.new("RGB", (8, 8), (shade,) * 3).save(tmp_path / f"{shade}.png")
    train(quick_config(tmp_path, tmp_path / "run", prediction_type="epsilon", max_train_steps=30))
    images = load_pipeline(tmp_path / "run")(8, seeded(), 20, "np").images
    assert ((images == 0) | (images == 1)).mean() < 0.02


def test_weights_that_are_not_finite_are_refused(pipe, pictures, tmp_path):
    pipe.unet.conv_out.bias.data[0] = torch.nan
    pipe.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not finite"):
        load_pipeline(tmp_path)
    with pytest.raises(RunError, match="not finite"):
        evaluate(pipe, EvaluationConfig(train_data_dir=pictures, metrics="bpd", num_images=1))
