import math

import numpy as np
import pytest
import torch
from scipy import stats
from support import make_pipeline, seeded

from ddpm_hf import DDPMScheduler
from ddpm_hf.diffusion import Gaussian
from ddpm_hf.likelihood import Estimator
from ddpm_hf.objectives import Objective, bound_term, bound_weight, output_error, stable_target
from ddpm_hf.samplers import Denoiser

LEVELS = torch.arange(256, dtype=torch.float64) / 127.5 - 1
PREDICTION_TYPES = ["epsilon", "sample", "v_prediction", "mu"]


def case(diffusion, t):
    x0 = LEVELS[torch.randint(256, (len(t), 3, 4, 4), generator=seeded())]
    noise = torch.randn(x0.shape, generator=seeded(1), dtype=torch.float64)
    return x0, noise, diffusion.q_sample(x0, t, noise)


@pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)
def test_the_ideal_output_reads_back_as_the_picture(prediction_type):
    diffusion, t = DDPMScheduler(prediction_type=prediction_type).diffusion, torch.tensor([0, 1, 400, 999])
    x0, noise, x_t = case(diffusion, t)
    torch.testing.assert_close(diffusion.predict(diffusion.ideal_output(x0, t, noise), x_t, t).x0, x0)


@pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)
@pytest.mark.parametrize("variance_type", ["fixed_small", "fixed_large"])
def test_the_kl_form_is_the_weighted_mse_form_plus_a_constant(prediction_type, variance_type):
    diffusion = DDPMScheduler(prediction_type=prediction_type, variance_type=variance_type).diffusion
    t = torch.tensor([1, 30, 400, 999])
    x0, noise, x_t = case(diffusion, t)
    beta = np.linspace(1e-4, 0.02, 1000)
    alpha_bar = np.cumprod(1 - beta)
    ratio = (1 - alpha_bar[t - 1]) / (1 - alpha_bar[t]) if variance_type == "fixed_large" else np.ones(4)
    for seed in (2, 3):
        output = torch.randn(x0.shape, generator=seeded(seed), dtype=torch.float64)
        kl = bound_term(diffusion, diffusion.predict(output, x_t, t), x0, x_t, t)
        weighted = bound_weight(diffusion, t) * output_error(diffusion, output, x0, noise, t)
        np.testing.assert_allclose(kl - weighted, (ratio - 1 - np.log(ratio)) / 2 / math.log(2), atol=1e-7)
    if (prediction_type, variance_type) == ("epsilon", "fixed_large"):  # eq. 12
        np.testing.assert_allclose(
            bound_weight(diffusion, t) * math.log(2), beta[t] / (2 * (1 - beta[t]) * (1 - alpha_bar[t]))
        )


@pytest.mark.parametrize(("mean", "std"), [(0.0, 0.01), (0.3, 1.0), (-1.2, 0.05), (5.0, 0.007)])
def test_the_256_bins_sum_to_one(mean, std):
    log_mass = Gaussian(torch.tensor(mean).double(), torch.tensor(2 * math.log(std)).double()).log_bin_mass(LEVELS)
    assert log_mass.isfinite().all() and float(log_mass.exp().sum()) == pytest.approx(1, abs=1e-9)


def test_the_decoder_is_right_far_into_the_tails():
    mean = torch.tensor([-0.9, 0.9], requires_grad=True)
    log_mass = Gaussian(mean, torch.tensor(2 * math.log(0.007))).log_bin_mass(torch.zeros(2))
    assert log_mass.tolist() == pytest.approx([stats.norm.logsf((0.9 - 1 / 255) / 0.007)] * 2, rel=1e-4)
    assert torch.autograd.grad(log_mass.sum(), mean)[0].isfinite().all()


def test_an_exact_denoiser_has_no_middle_terms():
    diffusion = DDPMScheduler(prediction_type="sample").diffusion
    x0 = torch.full((2, 1, 4, 4), float(LEVELS[200]))
    estimator = Estimator(diffusion, exact=False, seed=0)
    bound = estimator.summarise(estimator.measure(Denoiser(lambda x, t, labels: x0), x0, [0, 1]))
    alpha_bar = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    std = math.sqrt((1 - alpha_bar[0]) / (1 - alpha_bar[1]) * (1 - alpha_bar[1] / alpha_bar[0]))
    assert max(bound.terms[1:]) < 1e-9 and bound.evaluations <= 70
    assert bound.decoder == pytest.approx(-math.log2(2 * stats.norm.cdf(1 / 255 / std) - 1), rel=1e-4)
    assert bound.prior == pytest.approx(alpha_bar[-1] * float(LEVELS[200]) ** 2 / 2 / math.log(2), rel=0.01)


def test_the_estimate_is_unbiased_and_knows_its_error():
    pipe = make_pipeline()
    images = torch.randint(256, (4, 3, 8, 8), generator=seeded(), dtype=torch.uint8)
    differences = []
    for seed in range(6):
        exact, estimate = (pipe.bits_per_dim(images, exact, seed, "fp32") for exact in (True, False))
        assert exact.estimator_error == 0 and exact.bpd == pytest.approx(exact.prior + sum(exact.terms))
        differences.append((estimate.bpd - exact.bpd) / estimate.estimator_error)
    assert abs(np.mean(differences)) < 1.5 and 0.3 < np.std(differences) < 3


def test_hybrids_bound_trains_only_the_variance():
    diffusion, t = DDPMScheduler(variance_type="learned_range").diffusion, torch.tensor([0, 5, 700])
    x0, noise, x_t = case(diffusion, t)
    output = torch.randn(3, 6, 4, 4, generator=seeded(4), dtype=torch.float64, requires_grad=True)
    Objective(diffusion, "hybrid")(output, x0, x_t, noise, t).sum().backward()
    torch.testing.assert_close(output.grad[:, :3], 2 * (output[:, :3] - noise) / 48)
    assert output.grad[:, 3:].abs().sum((1, 2, 3)).min() > 0


def test_stable_target_is_the_posterior_mean_over_the_peers():
    diffusion, t = DDPMScheduler().diffusion, torch.tensor([3, 500, 900])
    x0, noise, x_t = case(diffusion, t)
    peers = torch.rand(5, 3, 4, 4, generator=seeded(5), dtype=torch.float64) * 2 - 1
    eligible = torch.tensor([True, True, False, True, True]).expand(3, -1)
    mean, mean_noise = stable_target(diffusion, x0, x_t, noise, t, peers, eligible)
    for i, (signal, spread) in enumerate(zip(*diffusion.scales(t))):
        candidates = torch.cat([x0[i, None], peers[eligible[i]]])
        weights = torch.distributions.Normal(signal * candidates, spread).log_prob(x_t[i]).sum((1, 2, 3)).softmax(0)
        torch.testing.assert_close(mean[i], torch.einsum("n,nchw->chw", weights, candidates))
    torch.testing.assert_close(diffusion.q_sample(mean, t, mean_noise), x_t)


def test_the_balanced_loss_is_the_error_in_v_with_limits_on_the_weights_of_epsilon():
    generator = torch.Generator().manual_seed(0)
    x0, noise, guess = torch.randn(3, 6, 3, 4, 4, generator=generator, dtype=torch.float64)
    t = torch.tensor([0, 10, 300, 500, 700, 999])
    alpha_bar = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0)[t].view(-1, 1, 1, 1)
    signal, spread = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
    x_t = signal * x0 + spread * noise
    # By Parseval's theorem these sum to the mean squared error. The first frequency is the mean colour.
    powers = torch.fft.fft2(guess - (signal * noise - spread * x0), norm="forward").abs().square().mean(1).flatten(1)
    limits = torch.tensor([50] + [6] * 15)
    outputs = {"v_prediction": guess, "epsilon": spread * x_t + signal * guess}
    for kind, output in outputs.items():
        objective = Objective(DDPMScheduler(prediction_type=kind).diffusion, "balanced")
        share = (limits * alpha_bar.view(-1, 1)).clamp(max=1) if kind == "epsilon" else 1
        torch.testing.assert_close(objective(output, x0, x_t, noise, t), (share * powers).sum(1))


def test_balanced_timesteps_follow_their_density():
    diffusion = DDPMScheduler().diffusion
    alpha_bar = diffusion.alpha_bar(torch.arange(1000))
    density = alpha_bar + 0.02 + 0.3 * torch.exp(-0.5 * ((alpha_bar.logit() + 4) / 1.6) ** 2)
    drawn = Objective(diffusion, "balanced").timesteps(10_000, torch.Generator().manual_seed(0))
    shares = torch.bincount(drawn // 100).double() / 10_000
    torch.testing.assert_close(shares, density.view(10, 100).sum(1) / density.sum(), atol=2e-4, rtol=0)
