import copy
import platform

import pytest
import torch
from diffusers import UNet2DModel
from support import ROOT, python, randomise, relative_error, seeded

from ddpm_hf import create_unet
from ddpm_hf.execution import Network, NetworkCache, TrainableUNet, convolutions, inference, norms, rewrite, tiled
from ddpm_hf.execution.support import is_covered

SMALL = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "norm_num_groups": 4,
    "down_block_types": ("AttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
}
COVERED = [
    {},
    {"attention_head_dim": None},
    {"add_attention": False},
    {"num_class_embeds": 3},
    {"in_channels": 1, "out_channels": 2},
    {"attention_head_dim": 12},
]
NOT_COVERED = [
    {"act_fn": "mish"},
    {"resnet_time_scale_shift": "scale_shift"},
    {"downsample_type": "resnet"},
    {"center_input_sample": True},
    {"mid_block_type": None},
]


def inputs(unet, size=(8, 8), count=3):
    x = torch.randn(count, unet.config.in_channels, *size, generator=seeded())
    return x, torch.arange(count) * 330 + 1, torch.arange(count) if unet.config.num_class_embeds else None


@pytest.fixture(params=["usual", "large-input"])
def every_path(request, monkeypatch):
    """The forms meant for large inputs, on small ones."""
    if request.param == "large-input":
        monkeypatch.setattr(convolutions, "WINOGRAD_MIN_WORK", 0)
        monkeypatch.setattr(convolutions, "ROWS_MIN_CHANNELS", 0)
        monkeypatch.setattr(convolutions, "TILES_MIN_CHANNELS", 0)
        monkeypatch.setattr(convolutions, "has_matrix_units", lambda dtype: False)
        monkeypatch.setattr(norms, "AFFINE_MIN_VALUES", 0)
        monkeypatch.setattr(rewrite, "MAX_SCORES", 0)


@pytest.mark.parametrize("preset", ["tiny", "small", "cifar10", "lsun256"])
def test_presets_match_the_stock_forward(preset):
    unet = randomise(create_unet(preset))
    x, t, _ = inputs(unet, (32, 32), 2)
    with torch.no_grad():
        expected = unet(x, t).sample
    assert is_covered(unet)
    assert relative_error(Network(unet, torch.float32)(x, t), expected) < 1e-5
    assert relative_error(Network(unet, torch.bfloat16)(x, t), expected) < 0.03


@pytest.mark.parametrize("config", COVERED + NOT_COVERED, ids=str)
def test_outputs_and_gradients_match_on_odd_configs(config, every_path):
    unet = randomise(UNet2DModel(**SMALL | config))
    assert is_covered(unet) == (config in COVERED)
    ours, (x, t, labels) = copy.deepcopy(unet), inputs(unet, (6, 10))
    expected = unet(x, t, labels).sample
    assert relative_error(Network(unet, torch.float32)(x, t, labels), expected) < 1e-5
    expected.sin().sum().backward()
    TrainableUNet(ours, torch.float32)(x, t, labels).sin().sum().backward()
    for (name, theirs), mine in zip(unet.named_parameters(), ours.parameters()):
        torch.testing.assert_close(mine.grad, theirs.grad, atol=3e-4, rtol=1e-3, msg=name)


def test_bf16_gradients_are_close_with_and_without_recomputation(every_path):
    unet = randomise(UNet2DModel(**SMALL))
    x, t, _ = inputs(unet)
    expected = torch.autograd.grad(unet(x, t).sample.square().mean(), list(unet.parameters()))
    for switch in (unet.disable_gradient_checkpointing, unet.enable_gradient_checkpointing):
        switch()
        loss = TrainableUNet(unet, torch.bfloat16)(x, t).square().mean()
        got = torch.autograd.grad(loss, list(unet.parameters()))
        assert relative_error(*(torch.cat([g.flatten() for g in side]) for side in (got, expected))) < 0.05


@pytest.mark.parametrize(("form", "scale", "size"), [(tiled.PLAIN, 1, (6, 4)), (tiled.UPSAMPLED, 2, (3, 5))])
def test_tiled_convolutions_and_their_gradients_are_exact(form, scale, size, monkeypatch):
    monkeypatch.setattr(tiled, "PIECE_VALUES", 700)  # several pieces, the last one short
    layer = randomise(torch.nn.Conv2d(12, 5, 3, padding=1).double())
    x = torch.randn(5, 12, *size, generator=seeded(), dtype=torch.float64, requires_grad=True)
    expected, got = layer(torch.nn.functional.interpolate(x, scale_factor=scale)), tiled.Winograd(layer, form)(x)
    ours, theirs = (torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]) for y in (got, expected))
    torch.testing.assert_close((got, *ours), (expected, *theirs), atol=1e-12, rtol=0)


def test_pieces_and_embeddings_made_ahead_change_nothing(every_path, monkeypatch):
    monkeypatch.setattr(inference, "PIECE_VALUES", 2 * 16 * 8 * 8)
    monkeypatch.setattr(inference, "EMBEDDINGS_AT_ONCE", 2)
    unet = randomise(UNet2DModel(**SMALL))
    network, x = Network(unet, torch.float32), inputs(unet)[0]
    network.expect([900, 500, 900, 40, 7])
    for t in (900, 500, 40, 900, 123, 7):
        assert relative_error(network(x, t), unet(x, t).sample) < 1e-5


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the policy is glibc's")
def test_freed_memory_is_kept_during_a_job_and_returned_after_it():
    program = """
import psutil, torch
from ddpm_hf.execution import reusing_memory
before = psutil.Process().memory_info().rss
def kept():
    bytearray(b"x") * 2**28
    print(round((psutil.Process().memory_info().rss - before) / 2**28))
with reusing_memory(torch.device("cpu")):
    with reusing_memory(torch.device("cpu")):
        pass
    kept()
kept()
"""
    assert python("-c", program).stdout.split() == ["1", "0"]


@pytest.mark.parametrize("recomputes", [False, True])
def test_training_forward_compiles_as_one_graph(recomputes):
    model = TrainableUNet(randomise(UNet2DModel(**SMALL, dropout=0.1)), torch.float32)
    if recomputes:
        model.unet.enable_gradient_checkpointing()
    x, t, _ = inputs(model.unet)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with_dropout = compiled(x, t)
    model.eval()
    torch.testing.assert_close(compiled(x, t), model(x, t))
    assert not torch.allclose(with_dropout, model(x, t))


@pytest.mark.skipif(platform.system() != "Linux", reason="Triton is built for Linux")
def test_the_gpu_kernels_are_right_in_tritons_interpreter():
    assert python(ROOT / "tests/kernel_checks.py", env={"TRITON_INTERPRET": "1"}).stdout == "checked\n"


def test_dropout_keeps_its_share_and_the_mean():
    torch.manual_seed(0)
    dropped = rewrite._dropout(torch.ones(7, 33, 31, 31).contiguous(memory_format=torch.channels_last), 0.1)
    assert float((dropped == 0).float().mean()) == pytest.approx(0.1, abs=0.003)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.004)


def test_cache_notices_changed_weights_and_hooks():
    unet, cache = randomise(UNet2DModel(**SMALL)), NetworkCache()
    x, t, _ = inputs(unet)
    first = cache.get(unet, torch.float32)
    first(x, t)
    assert cache.get(unet, torch.float32) is first
    unet.conv_in.weight.data.neg_()
    assert relative_error(cache.get(unet, torch.float32)(x, t), unet(x, t).sample) < 1e-5
    unet.conv_out.register_forward_hook(lambda module, arguments, output: output * 0)
    assert not cache.get(unet, torch.float32)(x, t).any()


def test_sampling_ignores_dropout_in_either_path():
    for config in ({}, {"act_fn": "mish"}):
        unet = randomise(UNet2DModel(**SMALL, **config, dropout=0.5))
        x, t, _ = inputs(unet)
        expected = unet(x, t).sample
        assert relative_error(Network(unet.train(), torch.float32)(x, t), expected) < 1e-5 and unet.training
