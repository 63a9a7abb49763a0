import inspect

import diffusers
import numpy as np
import pytest
import torch
from support import make_pipeline, seeded

from ddpm_hf import DDPMScheduler, InputError


def batch(seed, channels=3, size=4):
    return torch.randn(size, channels, 4, 4, generator=seeded(seed))


def test_signature_is_stocks():
    def defaults(cls):
        return [(p.name, p.default) for p in inspect.signature(cls.__init__).parameters.values()]

    assert defaults(DDPMScheduler) == defaults(diffusers.DDPMScheduler)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"beta_schedule": name} for name in ("scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace")),
        *({"variance_type": name} for name in ("fixed_small_log", "fixed_large", "learned_range", "learned")),
        {"prediction_type": "sample"},
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
        {"clip_sample": False},
        {"clip_sample_range": 0.5},
        {"thresholding": True, "sample_max_value": 2.0, "dynamic_thresholding_ratio": 0.9},
        {"timestep_spacing": "linspace"},
        {"steps_offset": 1, "variance_type": "fixed_small"},
        {"trained_betas": np.linspace(0.001, 0.03, 1000)},
    ],
    ids=str,
)
def test_agrees_with_stock_where_stock_is_right(options):
    ours, stock = DDPMScheduler(**options), diffusers.DDPMScheduler(**options)
    torch.testing.assert_close(ours.alphas_cumprod, stock.alphas_cumprod, atol=2e-6, rtol=1e-4)
    t = torch.tensor([3, 200, 600, 999])
    for method in ("add_noise", "get_velocity"):
        results = (getattr(scheduler, method)(batch(0), batch(1), t) for scheduler in (ours, stock))
        torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    output = batch(2)
    if "learned" in options.get("variance_type", ""):
        output = torch.cat([output, batch(3).abs() / 4], dim=1)
    for scheduler in (ours, stock):
        scheduler.set_timesteps(20)
    assert ours.timesteps.tolist() == stock.timesteps.tolist()
    for t in ours.timesteps[[1, 9, 18, 19]]:
        results = (scheduler.step(output, t, batch(0), seeded()).to_tuple() for scheduler in (ours, stock))
        torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("variance_type", "t"), [("fixed_small", 1), ("fixed_large", 500), ("fixed_large_log", 999)])
def test_step_is_algorithm_2_in_float64(variance_type, t):
    beta = np.linspace(1e-4, 0.02, 1000)
    alpha_bar = np.cumprod(1 - beta)
    x, eps = batch(0).double(), batch(1).double()
    variance = beta[t] * ((1 - alpha_bar[t - 1]) / (1 - alpha_bar[t]) if variance_type == "fixed_small" else 1)
    z = torch.randn(x.shape, generator=seeded(), dtype=torch.float64)
    expected = (x - beta[t] / np.sqrt(1 - alpha_bar[t]) * eps) / np.sqrt(1 - beta[t]) + np.sqrt(variance) * z
    got = DDPMScheduler(variance_type=variance_type, clip_sample=False).step(eps, t, x, seeded()).prev_sample
    torch.testing.assert_close(got, expected, atol=1e-9, rtol=0)


def test_batched_timesteps_equal_one_at_a_time():
    scheduler, t = DDPMScheduler(variance_type="fixed_large"), torch.tensor([900, 0, 100, 500])
    scheduler.set_timesteps(10)
    together = scheduler.step(batch(1), t, batch(0), [seeded(i) for i in range(4)]).prev_sample
    for i in range(4):
        alone = scheduler.step(batch(1)[i, None], t[i], batch(0)[i, None], seeded(i)).prev_sample
        torch.testing.assert_close(together[i, None], alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_adds_noise_at_the_first_steps(dtype):
    noise = torch.ones(2, 1, dtype=dtype)
    noisy = DDPMScheduler().add_noise(torch.zeros_like(noise), noise, torch.tensor([0, 1]))
    assert noisy.dtype == dtype
    assert noisy.flatten().tolist() == pytest.approx([0.01, 0.01483], rel=0.01)


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
def test_every_grid_has_its_count_and_starts_near_noise(spacing):
    ours, stock = DDPMScheduler(timestep_spacing=spacing), diffusers.DDPMScheduler(timestep_spacing=spacing)
    for count in range(1, 1001):
        grid = ours.grid(count)
        assert len(set(grid)) == count and grid == sorted(grid, reverse=True)
        assert grid[-1] >= 0 and 1000 - 2 * 1000 / count - 1 <= grid[0] <= 999
        stock.set_timesteps(count)
        if count > 1 and len(stock.timesteps) == count and stock.timesteps[0] >= 1000 - 2 * (1000 // count):
            assert grid == stock.timesteps.tolist()


def test_last_step_adds_no_noise_wherever_the_chain_ends():
    scheduler = DDPMScheduler(timestep_spacing="trailing", variance_type="fixed_large")
    scheduler.set_timesteps(10)
    result = scheduler.step(batch(1), 99, batch(0))
    torch.testing.assert_close(result.prev_sample, result.pred_original_sample)


def test_stays_finite_where_stock_does_not():
    negative = torch.cat([batch(1), -batch(2).abs()], dim=1)
    assert DDPMScheduler(variance_type="learned").step(negative, 500, batch(0)).prev_sample.isfinite().all()
    zero_snr = DDPMScheduler(rescale_betas_zero_snr=True, clip_sample=False)
    assert zero_snr.step(batch(1), 999, batch(0)).prev_sample.isfinite().all()


@pytest.mark.warns("not at noise")
def test_a_schedule_that_stops_short_of_noise_warns(caplog):
    DDPMScheduler(200)
    assert "alpha_bar = 0.13" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"variance_type": "fixed_smal"},
        {"prediction_type": "eps"},
        {"beta_schedule": "cosine"},
        {"timestep_spacing": "even"},
        {"num_train_timesteps": 0},
        {"beta_end": 1.5},
        {"trained_betas": [0.1, 0.2]},
        {"clip_sample_range": -1},
    ],
    ids=str,
)
def test_nonsense_options_are_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        DDPMScheduler(**options)


def test_nonsense_calls_are_refused_by_name():
    scheduler = DDPMScheduler()
    for t in (-1, 1000, 2.5, torch.tensor([1, 2])):
        with pytest.raises(InputError, match="timesteps"):
            scheduler.step(batch(1), t, batch(0))
    with pytest.raises(InputError, match="model_output"):
        scheduler.step(batch(1, channels=6), 5, batch(0))
    for arguments in ({}, {"num_inference_steps": 0}, {"num_inference_steps": 1001}, {"timesteps": [1, 5]}):
        with pytest.raises(InputError, match="steps"):
            scheduler.set_timesteps(**arguments)
    scheduler.set_timesteps(timesteps=[900, 40, 3])
    assert scheduler.previous_timestep(torch.tensor([900, 3])).tolist() == [40, -1]
    with pytest.raises(InputError, match="set_timesteps"):
        scheduler.step(batch(1), 41, batch(0))


def test_positional_arguments_survive_from_config():
    assert len(DDPMScheduler.from_scheduler(diffusers.DDPMScheduler(200, 5e-4, 0.1)).betas) == 200
    other = diffusers.DPMSolverMultistepScheduler.from_config(DDPMScheduler(200, 5e-4, 0.1).config)
    assert len(other.betas) == 200 and other.config.timestep_spacing == "linspace"


def test_works_in_stocks_pipeline():
    pipe = make_pipeline()
    schedulers = (pipe.scheduler, diffusers.DDPMScheduler.from_config(pipe.scheduler.config))
    images = (diffusers.DDPMPipeline(pipe.unet, s)(2, seeded(), 10, "np").images for s in schedulers)
    np.testing.assert_allclose(*images, atol=1e-3)
