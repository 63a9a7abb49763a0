import copy

import numpy as np
import pytest
import torch
from support import make_pipeline, quick_config, randomise, seeded, whole_state

from ddpm_hf import create_unet, train
from ddpm_hf.execution import Network, TrainableUNet

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_rewrite_matches_stock(dtype, tolerance, compiled):
    unet = randomise(create_unet("small")).cuda()
    x, t = torch.randn(4, 3, 32, 32, device="cuda"), torch.tensor([0, 10, 500, 999], device="cuda")
    expected, trainable = unet(x, t).sample, TrainableUNet(copy.deepcopy(unet), dtype)
    for network in (Network(unet, dtype, compiled), torch.compile(trainable, disable=not compiled)):
        assert (network(x, t) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("place", ["to", "enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_samples_match_the_cpus(place):
    pipe = make_pipeline()
    if place != "enable_sequential_cpu_offload":
        pipe.tune([4], 16, precision="fp32")
    expected = pipe(2, seeded(), 4, "np", precision="fp32").images
    getattr(pipe, place)(device="cuda")
    assert np.abs(pipe(2, seeded(), 4, "np", precision="fp32").images - expected).mean() < 0.01


@pytest.mark.parametrize(
    "options", [{}, {"mixed_precision": "fp16"}, {"compile": True, "class_conditional": True}], ids=str
)
def test_trains_and_resumes(options, pictures, tmp_path):
    for steps in (3, 6):
        train(quick_config(pictures, tmp_path, max_train_steps=steps, resume_from_checkpoint="latest", **options))
    assert whole_state(tmp_path, 6)["conv_out.weight"].abs().max() > 1e-4
