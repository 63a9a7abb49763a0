"""Gaussian data has an exact denoiser and an ODE with a closed-form solution."""

import diffusers
import numpy as np
import pytest
import torch
from support import make_pipeline, seeded

from ddpm_hf import DDPMPipeline, DDPMScheduler
from ddpm_hf.samplers import Denoiser, final, foreign, run
from ddpm_hf.samplers.fast import default_plan, fast
from ddpm_hf.samplers.tuning import Reference, grey_level_error, tune

FREQUENCY = torch.hypot(torch.fft.fftfreq(16)[:, None], torch.fft.rfftfreq(16))
POWER = 0.006 / (FREQUENCY**2 + 0.001)  # falling as in photographs


def filtered(x, gain):
    return torch.fft.irfft2(torch.fft.rfft2(x) * gain.float(), (16, 16))


def variance(diffusion, t):
    return diffusion.alpha_bar(t) * POWER + 1 - diffusion.alpha_bar(t)


def exact_denoiser(diffusion):
    def network(x, t, conditioning):
        x0 = filtered(x, diffusion.scales(t)[0] * POWER / variance(diffusion, t))
        of_x0, of_x = diffusion.output_weights(t)
        return float(of_x0) * x0 + float(of_x) * x

    return Denoiser(network)


def solution(diffusion, noise):
    return filtered(noise, (POWER / variance(diffusion, len(diffusion) - 1)).sqrt())


def noise(seed, count=8):
    return torch.randn(count, 3, 16, 16, generator=seeded(seed))


def error_of(diffusion, sampler, x):
    return grey_level_error(final(run(exact_denoiser(diffusion), sampler, x)), solution(diffusion, x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prediction_type": "v_prediction"},
        {"prediction_type": "sample"},
        {"prediction_type": "mu"},
        {"beta_schedule": "squaredcos_cap_v2"},
    ],
    ids=str,
)
def test_converges_to_the_odes_solution(options):
    diffusion, x = DDPMScheduler(**options, clip_sample=False).diffusion, noise(0)
    errors = [error_of(diffusion, fast(diffusion, default_plan(diffusion, count, 999)), x) for count in (5, 20, 100)]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.4
    assert grey_level_error(Reference(exact_denoiser(diffusion), diffusion, x).at(-1), solution(diffusion, x)) < 0.4


@pytest.mark.parametrize("count", [10, 20])
def test_default_is_as_good_as_stocks_best(count):
    diffusion, x = DDPMScheduler().diffusion, noise(0)
    stock = foreign(diffusers.UniPCMultistepScheduler(use_karras_sigmas=True), count, None)
    assert error_of(diffusion, fast(diffusion, default_plan(diffusion, count, 999)), x) <= 1.02 * error_of(
        diffusion, stock, x
    )


@pytest.mark.pretrained
def test_default_beats_stock_at_five_steps_on_the_public_checkpoint(public_pipe):
    denoiser, x = public_pipe.denoiser(4), torch.randn(4, 3, 32, 32, generator=seeded())
    truth = Reference(denoiser, public_pipe.diffusion, x, 40).at(-1)
    ours = public_pipe(latents=x, num_inference_steps=5, output_type="pt").images * 2 - 1
    stock = final(run(denoiser, foreign(diffusers.UniPCMultistepScheduler(use_karras_sigmas=True), 5, None), x))
    assert grey_level_error(ours, truth) < grey_level_error(stock, truth)


def test_a_fit_wins_on_fresh_noise():
    diffusion, x = DDPMScheduler().diffusion, noise(1)
    fit = tune(exact_denoiser(diffusion), diffusion, noise(0, 16), [6], quiet=True)[6]
    assert error_of(diffusion, fast(diffusion, fit.plan), x) < fit.error_before / 5


def test_a_poor_mu_model_stays_finite():
    pipe = make_pipeline(prediction_type="mu", num_train_timesteps=1000, beta_end=0.02)
    assert np.isfinite(pipe(1, seeded(), 30, "np").images).all()


def test_any_count_from_any_start_has_distinct_steps():
    diffusion = DDPMScheduler().diffusion
    for start, count in [(999, n) for n in (1, 2, 3, 61, 501, 999, 1000)] + [(0, 1), (3, 4), (99, 7)]:
        plan = default_plan(diffusion, count, start)
        assert plan.timesteps[0] == start and plan.timesteps[-1] >= 0 and plan.weights.isfinite().all()
        assert len(plan.timesteps) == count and (np.diff(plan.timesteps) < 0).all()


@pytest.mark.parametrize(
    "options", [{}, {"variance_type": "learned_range"}, {"classes": ["a", "b"]}, {"channels": 1}], ids=str
)
def test_a_fit_is_saved_and_used_only_with_its_own_model(options, tmp_path):
    def sample(pipe):
        return pipe(2, seeded(9), 4, "np", precision="fp32").images

    pipe, untuned = make_pipeline(**options), make_pipeline(**options)
    assert list(pipe.tune([4], 16, precision="fp32")) == [4]
    pipe.save_pretrained(tmp_path)
    loaded = DDPMPipeline.from_pretrained(tmp_path)
    np.testing.assert_allclose(sample(loaded), sample(pipe), atol=1e-4)
    assert not np.allclose(sample(pipe), sample(untuned), atol=1e-3)

    for changed in (pipe, untuned):
        changed.unet.conv_out.bias.data += 0.01
    np.testing.assert_array_equal(sample(pipe), sample(untuned))
    loaded.scheduler = DDPMScheduler.from_config(loaded.scheduler.config, beta_end=0.25)
    other = make_pipeline(**options, beta_end=0.25)
    np.testing.assert_allclose(sample(loaded), sample(other), atol=1e-4)
