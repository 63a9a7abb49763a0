import math

import diffusers
import pytest
import torch
from support import seeded
from torch.utils.flop_counter import FlopCounterMode

from ddpm_hf import InputError, create_unet
from ddpm_hf.unet import multiplications, sample_shape


@pytest.mark.parametrize(("preset", "count"), [("cifar10", 35_746_307), ("lsun256", 113_673_219), ("tiny", 1_063_651)])
@pytest.mark.full_width
def test_parameter_counts(preset, count):
    with torch.device("meta"):
        unet = create_unet(preset)
    assert type(unet) is diffusers.UNet2DModel and unet.num_parameters() == count


def test_initialisation_is_the_papers():
    unet = create_unet("small")
    weight = unet.mid_block.resnets[0].conv1.weight.detach()
    assert weight.std() == pytest.approx(math.sqrt(1 / (128 * 9)), rel=0.02)
    assert weight.abs().max() <= math.sqrt(3 / (128 * 9))
    for name, parameter in unet.named_parameters():
        if name.endswith(("bias", "conv2.weight", "to_out.0.weight", "conv_out.weight")):
            assert parameter.abs().max() < 1e-5, name


@pytest.mark.pretrained
def test_cifar10_is_the_public_checkpoints_function(public_pipe):
    unet, x = create_unet("cifar10").eval(), torch.randn(1, 3, 32, 32, generator=seeded())
    unet.load_state_dict(public_pipe.unet.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(unet(x, 321).sample, public_pipe.unet(x, 321).sample, atol=1e-5, rtol=0)


@pytest.mark.parametrize("preset", ["cifar10", "lsun256", "small", "tiny"])
@pytest.mark.parametrize(("size", "channels"), [((28, 28), 1), ((24, 40), 4), ((128, 128), 3)])
def test_adapts_to_sizes_and_channels(preset, size, channels):
    with torch.device("meta"):
        x = torch.empty(1, channels, *size)
        assert create_unet(preset, size, channels)(x, 5).sample.shape == x.shape


def test_an_impossible_size_names_the_nearest():
    with pytest.raises(InputError, match="28 or 32"):
        create_unet("tiny", 30)


@pytest.mark.full_width
@pytest.mark.parametrize("preset", ["tiny", "latent", "small", "cifar10", "lsun256"])
def test_the_estimate_of_multiplications_is_within_a_quarter_of_torchs_count(preset):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        unet = create_unet(preset)
        unet(torch.empty(1, *sample_shape(unet)), 0)
    assert multiplications(unet) == pytest.approx(counter.get_total_flops() / 2, rel=0.25)
