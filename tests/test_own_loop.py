"""`optimize_unet`, `create_optimizer` and `training_loss`, in loops that are not ours."""

import copy
import json

import diffusers
import pytest
import torch
from diffusers import UNet2DModel
from support import python, randomise, relative_error, seeded, two_processes

from ddpm_hf import DDPMPipeline, InputError, create_optimizer, create_unet, optimize_unet, training_loss
from ddpm_hf.models.execution import rewrite
from ddpm_hf.models.execution.support import is_covered


def small(**config):
    return randomise(create_unet("tiny", 8, block_out_channels=(16, 16), **config))


def draw(*shape):
    return torch.randn(shape, generator=seeded(7))


@pytest.fixture
def rewrites(monkeypatch):
    calls, call = [], rewrite.RewrittenUNet.__call__
    monkeypatch.setattr(rewrite.RewrittenUNet, "__call__", lambda self, *x: calls.append(self.dtype) or call(self, *x))
    return calls


@pytest.mark.parametrize("t", [3, 3.5, torch.tensor(3.5), torch.tensor([3]), torch.tensor([3, 900])], ids=str)
@pytest.mark.parametrize("labels", [None, torch.tensor([2, 0])], ids=["plain", "classes"])
def test_it_is_stocks_call_and_gradient_on_the_same_parameters(t, labels, rewrites):
    unet = small(num_class_embeds=None if labels is None else 3)
    model, x = optimize_unet(unet), draw(2, 3, 8, 8)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), unet.parameters(), strict=True))
    outputs = [model(x, t, labels, return_dict=False)[0], unet(x, t, class_labels=labels).sample]
    assert rewrites == [torch.float32] and relative_error(*outputs) < 1e-5
    gradients = [torch.autograd.grad(output.sin().sum(), list(unet.parameters())) for output in outputs]
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-3)


def test_it_follows_autocast_dropout_copies_and_later_hooks(rewrites):
    unet, x = small(dropout=0.5), draw(2, 3, 8, 8)
    model = optimize_unet(unet)
    expected = unet(x, 5).sample
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(model(x, 5).sample, expected) < 0.03 and rewrites == [torch.bfloat16]
    assert relative_error(model.train()(x, 5).sample, expected) > 0.05
    unet.eval()
    other = copy.deepcopy(model)
    unet.conv_out.register_forward_hook(lambda module, inputs, output: output * 0)
    assert not model(x, 5).sample.any() and relative_error(other(x, 5).sample, expected) < 1e-5
    with pytest.raises(ValueError, match="class"):
        other(x, 5, torch.tensor([0, 1]))


def test_a_network_that_is_not_covered_runs_on_its_own():
    for network in (small(act_fn="mish"), torch.nn.Conv2d(3, 3, 1)):
        assert optimize_unet(network) is network
    model = optimize_unet(small()).double()
    assert model(draw(1, 3, 8, 8).double(), 3).sample.dtype == torch.float64


def test_it_saves_and_samples_as_a_stock_network(tmp_path):
    unet = small()
    diffusers.DDPMPipeline(optimize_unet(unet), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["unet"] == ["diffusers", "UNet2DModel"]
    torch.testing.assert_close(UNet2DModel.from_pretrained(tmp_path / "unet").state_dict(), unet.state_dict())
    assert is_covered(optimize_unet(unet)) and "forward" not in vars(unet)


def test_adams_share_of_the_optimizer_is_adamw():
    ours, theirs = small(), small()
    optimizers = [
        create_optimizer(ours, 0.01, weight_decay=0.1),
        torch.optim.AdamW(theirs.parameters(), 0.03, (0.9, 0.95), weight_decay=0.1),
    ]
    for step in range(3):
        for network, optimizer in zip((ours, theirs), optimizers):
            for parameter in network.parameters():
                parameter.grad = torch.randn(parameter.shape, generator=seeded(step))
            optimizer.step()
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters()):
        is_adams = mine.ndim == 1 or name.startswith(("conv_in", "conv_out"))
        assert (relative_error(mine, other) < 1e-5) == is_adams, name


@pytest.mark.full_width
def test_the_optimizer_has_the_recipes_rate_and_leaves_frozen_and_unused_parameters():
    unet = randomise(create_unet("tiny", 8))
    unet.mid_block.requires_grad_(False)
    before, optimizer = copy.deepcopy(unet), create_optimizer(unet)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([4e-3, 12e-3])
    optimizer.step(lambda: unet.time_embedding(draw(2, 32)).sum().backward())
    for (name, now), then in zip(unet.named_parameters(), before.parameters()):
        assert torch.equal(now, then) != name.startswith("time_embedding"), name
    with pytest.raises(InputError, match="network itself"):
        create_optimizer(unet.parameters())


@pytest.mark.parametrize("kind", [diffusers.DDPMScheduler, diffusers.DDIMScheduler])
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_the_simple_loss_is_equation_14(kind, prediction_type):
    scheduler, images, seen = kind(prediction_type=prediction_type), draw(64, 3, 8, 8).clamp(-1, 1), []

    def model(x, t):
        seen.extend([x, t])
        return diffusers.models.unets.unet_2d.UNet2DOutput(x / 2)

    loss = training_loss(model, scheduler, images, loss="simple", generator=seeded())
    x, t = seen
    alpha_bar = scheduler.alphas_cumprod[t].double().view(-1, 1, 1, 1)
    noise = (x - alpha_bar.sqrt() * images) / (1 - alpha_bar).sqrt()
    target = noise if prediction_type == "epsilon" else alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * images
    assert float(noise.std()) == pytest.approx(1, abs=0.03) and 400 < t.float().mean() < 600
    assert loss.shape == () and float(loss) == pytest.approx(float((x / 2 - target).square().mean()), rel=1e-3)


def test_each_place_in_a_batch_gets_every_noise_level():
    scheduler, drawn = diffusers.DDPMScheduler(prediction_type="v_prediction"), []

    def model(x, t):
        drawn.append(t)
        return diffusers.models.unets.unet_2d.UNet2DOutput(x)

    generator = seeded()
    for _ in range(200):
        training_loss(model, scheduler, torch.zeros(4, 1, 1, 1), generator=generator)
    means = torch.stack(drawn).float().mean(0)
    assert means.max() - means.min() < 80
    with pytest.raises(InputError, match="floats in"):
        training_loss(model, scheduler, torch.zeros(4, 3, 8, 8, dtype=torch.uint8))


LOOP = """
import sys, diffusers, pytest, torch, ddpm_hf
from accelerate import Accelerator
from accelerate.utils import gather_object
from diffusers.optimization import get_scheduler
from ddpm_hf.models.execution import fingerprint

folder = sys.argv[1]
colours = torch.tensor([0.8, -0.8]).view(2, 1, 1, 1).expand(2, 3, 8, 8)
scheduler = diffusers.DDPMScheduler(prediction_type="v_prediction")

def run(first, last):
    accelerator = Accelerator(mixed_precision=sys.argv[2], gradient_accumulation_steps=2)
    torch.manual_seed(first + accelerator.process_index)
    unet = ddpm_hf.create_unet("tiny", 8, block_out_channels=(16, 16), num_class_embeds=2)
    optimizer = ddpm_hf.create_optimizer(unet)
    rates = get_scheduler("constant_with_warmup", optimizer, num_warmup_steps=5)
    model, optimizer, rates = accelerator.prepare(ddpm_hf.optimize_unet(unet), optimizer, rates)
    ema = diffusers.EMAModel(model.parameters(), decay=0.5)
    accelerator.register_for_checkpointing(ema)
    if first:
        accelerator.load_state(folder + "/state")
    for step in range(first, last):
        with accelerator.accumulate(model):
            labels = torch.arange(4) % 2
            accelerator.backward(ddpm_hf.training_loss(model, scheduler, colours[labels], labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            rates.step()
            optimizer.zero_grad()
        ema.step(model.parameters())
        if step + 1 == last - 4 and not first:
            accelerator.save_state(folder + "/state")
            accelerator.wait_for_everyone()
    ema.copy_to(unet.parameters())
    if model.forward is not unet.forward and sys.argv[2] != "no":
        with pytest.raises(ddpm_hf.InputError, match="before accelerator.prepare"):
            ddpm_hf.optimize_unet(model)
    return accelerator, accelerator.unwrap_model(model)

steps = int(sys.argv[3])
accelerator, whole = run(0, steps)
resumed = run(steps - 4, steps)[1]
assert len(set(gather_object([fingerprint(whole), fingerprint(resumed)]))) == 1
assert ddpm_hf.DDPMPipeline(whole, scheduler).network().rewritten
if accelerator.is_main_process:
    diffusers.DDPMPipeline(whole, scheduler).save_pretrained(folder + "/model")
accelerator.end_training()
"""


@pytest.mark.slow
def test_a_whole_loop_under_accelerate_resumes_exactly_and_learns_its_classes(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    two_processes(tmp_path / "loop.py", tmp_path, "no", 200)
    pipe = DDPMPipeline.from_pretrained(tmp_path / "model")
    images = pipe(2, seeded(), 10, "np", class_labels=[0, 1]).images
    assert images.mean((1, 2, 3)).tolist() == pytest.approx([0.9, 0.1], abs=0.1)


@pytest.mark.slow
def test_that_loop_in_mixed_precision(tmp_path):
    python("-c", LOOP, tmp_path, "bf16", 8)
    assert UNet2DModel.from_pretrained(tmp_path / "model/unet").conv_out.weight.abs().max() > 1e-3
