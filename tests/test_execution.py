import copy
import platform

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DModel
from support import ROOT, make_pipeline, python, randomise, relative_error, seeded

from ddpm_hf import create_unet
from ddpm_hf.models import autoencoder
from ddpm_hf.models.conditioning import Conditioning
from ddpm_hf.models.execution import (
    Network,
    NetworkCache,
    TrainableUNet,
    convolutions,
    inference,
    norms,
    rewrite,
    winograd,
)
from ddpm_hf.models.execution.support import is_covered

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
    {"time_embedding_type": "learned", "num_train_timesteps": 1000},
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
    return x, torch.arange(count) * 330 + 1, Conditioning(torch.arange(count) if unet.config.num_class_embeds else None)


@pytest.fixture(params=["usual", "large-input"])
def every_path(request, monkeypatch):
    """The forms meant for large inputs, on small ones. Gives the forms that have run, and those that should."""
    if request.param == "large-input":
        monkeypatch.setattr(convolutions, "WINOGRAD_MIN_TILES", 0)
        monkeypatch.setattr(convolutions, "WINOGRAD_MIN_TRAINING_TILES", 0)
        monkeypatch.setattr(convolutions, "WINOGRAD_MIN_CHANNELS", 0)
        monkeypatch.setattr(norms, "AFFINE_MIN_VALUES", 0)
    ran = set()

    def watch(owner, method):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args, **kwargs: ran.add(owner.__name__) or original(*args, **kwargs))

    for owner in (rewrite.RewrittenUNet, convolutions.PackedConv):
        watch(owner, "__call__")
    watch(norms._AffineNorm, "apply")
    watch(winograd, "convolve")
    can_pack = convolutions.runs_packed(torch.float32, torch.device("cpu"))
    large = {"_AffineNorm", winograd.__name__} if request.param == "large-input" else set()
    expected = {"RewrittenUNet", "PackedConv", *large} - (set() if can_pack else {"PackedConv"})
    return ran, expected


@pytest.mark.parametrize("preset", ["tiny", "latent", "small", "cifar10", "lsun256"])
@pytest.mark.slow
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
    ours, (x, t, conditioning) = copy.deepcopy(unet), inputs(unet, (4, 12))
    expected = unet(x, t, conditioning.labels).sample
    assert relative_error(Network(unet, torch.float32)(x, t, conditioning), expected) < 1e-5
    expected.sin().sum().backward()
    TrainableUNet(ours, torch.float32)(x, t, conditioning).sin().sum().backward()
    for (name, theirs), mine in zip(unet.named_parameters(), ours.parameters()):
        torch.testing.assert_close(mine.grad, theirs.grad, atol=3e-4, rtol=1e-3, msg=name)
    ran, wanted = every_path
    assert ran == (wanted if config in COVERED else set())


def test_bf16_gradients_are_close_with_and_without_recomputation(every_path):
    unet = randomise(UNet2DModel(**SMALL))
    x, t, _ = inputs(unet)
    expected = torch.autograd.grad(unet(x, t).sample.square().mean(), list(unet.parameters()))
    for switch in (unet.disable_gradient_checkpointing, unet.enable_gradient_checkpointing):
        switch()
        loss = TrainableUNet(unet, torch.bfloat16)(x, t).square().mean()
        got = torch.autograd.grad(loss, list(unet.parameters()))
        assert relative_error(*(torch.cat([g.flatten() for g in side]) for side in (got, expected))) < 0.05
    ran, wanted = every_path
    assert ran == wanted - {"PackedConv", winograd.__name__}


@pytest.mark.parametrize("config", [{}, {"act_fn": "mish"}], ids=["rewritten", "stock"])
def test_gradients_match_behind_a_frozen_first_layer(config):
    unet = randomise(UNet2DModel(**SMALL | config))
    unet.conv_in.requires_grad_(False)
    ours, (x, t, _) = copy.deepcopy(unet), inputs(unet)
    unet(x, t).sample.sin().sum().backward()
    TrainableUNet(ours, torch.float32)(x, t).sin().sum().backward()
    gradients = [[parameter.grad for parameter in side.parameters()] for side in (ours, unet)]
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-3)


def test_pieces_change_nothing(every_path, monkeypatch):
    monkeypatch.setattr(inference, "CHUNK_VALUES", 2 * 16 * 8 * 8)
    unet = randomise(UNet2DModel(**SMALL))
    x, t, _ = inputs(unet)
    assert relative_error(Network(unet, torch.float32)(x, t), unet(x, t).sample) < 1e-5
    ran, wanted = every_path
    assert ran == wanted


def test_a_key_from_a_newer_diffusers_sends_the_network_to_its_own_forward():
    unet = UNet2DModel(**SMALL)
    unet.register_to_config(_private=1)
    assert is_covered(unet)
    unet.register_to_config(skip_scale=0.5)
    assert not is_covered(unet)


def test_missing_private_apis_cost_only_speed(monkeypatch):
    monkeypatch.setattr(convolutions, "onednn", object())
    monkeypatch.setattr(convolutions, "_can_pack", convolutions._can_pack.__wrapped__)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    pipe = make_pipeline()
    x, t, _ = inputs(pipe.unet)
    assert relative_error(pipe.denoiser(3)(x, t), pipe.unet(x, t).sample) < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the policy is glibc's")
def test_only_a_command_changes_the_allocator_or_the_warning_filters(pictures, tmp_path):
    program = f"""
import psutil, warnings, ddpm_hf, ddpm_hf.cli
def report():
    before = psutil.Process().memory_info().rss
    bytearray(b"x") * 2**28
    kept = round((psutil.Process().memory_info().rss - before) / 2**28)
    print("report", kept, "bomb" in str(warnings.filters).lower())
class Watch(ddpm_hf.TrainCallback):
    def on_step_end(self, state):
        report()
config = ddpm_hf.TrainConfig(train_data_dir={str(pictures)!r}, output_dir="run", max_train_steps=1)
ddpm_hf.train(config, callbacks=[Watch()])
ddpm_hf.cli.main(["sample", "run", "--num_images=1"])
report()
"""
    lines = python("-c", program, cwd=tmp_path).stdout.splitlines()
    assert [line for line in lines if line.startswith("report")] == ["report 0 False", "report 1 True"]


@pytest.mark.slow
@pytest.mark.parametrize("recomputes", [False, True])
def test_training_forward_compiles_as_one_graph(recomputes):
    model = TrainableUNet(randomise(UNet2DModel(**SMALL, dropout=0.1)), torch.float32).train()
    if recomputes:
        model.unet.enable_gradient_checkpointing()
    x, t, _ = inputs(model.unet)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with_dropout = compiled(x, t)
    model.eval()
    torch.testing.assert_close(compiled(x, t), model(x, t))
    assert not torch.allclose(with_dropout, model(x, t))


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="Triton is built for Linux")
def test_the_gpu_kernels_are_right_in_tritons_interpreter():
    assert python(ROOT / "tests/kernel_checks.py", env={"TRITON_INTERPRET": "1"}).stdout == "checked\n"


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="Triton is built for Linux")
@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (90, "bfloat16")], ids=["T4", "H100"])
def test_the_gpu_kernels_compile_for_real_cards_and_each_norm_only_once(capability, dtype, tmp_path):
    built = python(ROOT / "tests/kernel_builds.py", capability, dtype, env={"TRITON_CACHE_DIR": str(tmp_path)})
    assert built.stdout.split() == ["add_bias", "add_bias", "norm_backward", "norm_forward", "sum_pixels", "sum_pixels"]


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


@pytest.mark.parametrize("shape", [(1, 4, 4), (5, 8, 12), (2, 28, 8)])
@pytest.mark.parametrize("tiles", [1, 5, 128])
def test_winograd_is_the_float64_convolution_within_rounding(shape, tiles, monkeypatch):
    monkeypatch.setattr(winograd, "PART_TILES", tiles)
    sizes = [(*shape, 24), (16, 24, 3, 3), (16,), (*shape, 16)]
    *leaves, of_y = (torch.randn(size, generator=seeded(seed)) for seed, size in enumerate(sizes))
    x, weight, bias = (leaf.requires_grad_() for leaf in leaves)
    ours = winograd.Winograd.apply(x, winograd.transform_kernel(weight), bias)
    exact = torch.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), bias.double(), padding=1).permute(0, 2, 3, 1)
    results = [(y, *torch.autograd.grad(y, leaves, of_y.to(y))) for y in (ours, exact)]
    assert max(relative_error(*pair) for pair in zip(*results)) < 3e-6
    if convolutions.runs_packed(torch.float32, x.device):
        with torch.no_grad():
            packed = winograd.convolve(x, convolutions.packed_products(winograd.transform_kernel(weight), tiles), bias)
        assert relative_error(packed, exact) < 3e-6


@pytest.mark.parametrize("config", [{}, {"mid_block_add_attention": False, "use_quant_conv": False}], ids=str)
def test_the_autoencoder_matches_stock_and_follows_its_weights(config, every_path, monkeypatch):
    monkeypatch.setattr(autoencoder, "bf16_or_fp32", lambda device: torch.float32)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = AutoencoderKL(**blocks, block_out_channels=(8, 16), norm_num_groups=2, **config)
    for seed, count in enumerate((3, 1)):
        randomise(model, seed)
        x = torch.randn(count, 3, 8, 24, generator=seeded())
        z = autoencoder.encode(model, x)
        assert relative_error(z, model.encode(x).latent_dist.mean) < 1e-5
        assert relative_error(autoencoder.decode(model, z), model.decode(z).sample) < 1e-5
    ran, wanted = every_path
    assert ran == wanted - {"RewrittenUNet"}
