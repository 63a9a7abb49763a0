import copy
import gc
import json

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from PIL import Image
from support import (
    ROOT,
    at_step,
    make_pipeline,
    python,
    quick_config,
    quick_flags,
    randomise,
    relative_error,
    seeded,
    whole_state,
    write_pictures,
)

from ddpm_hf import (
    DistillConfig,
    create_optimizer,
    create_unet,
    distill,
    load_pipeline,
    optimize_unet,
    train,
    training_loss,
)
from ddpm_hf.models import augmentation
from ddpm_hf.models.execution import Network, TrainableUNet, inference, support
from ddpm_hf.runtime import graphs
from ddpm_hf.runtime.devices import exact_fp32
from ddpm_hf.training import guides
from ddpm_hf.training.step import Stepper

pytestmark = pytest.mark.gpu
PRECISIONS = [(torch.float32, 1e-4), (torch.bfloat16, 0.05), (torch.float16, 0.01)]
# Adam's first steps are signs, which would blow rounding up; a large ε keeps them in proportion to the gradient.
STEADY = {"mixed_precision": "no", "adam_epsilon": 1e-3, "dropout": 0.1, "logging_steps": 1, "lr_warmup_steps": 8}


def raw_weights(run, step):
    return torch.cat([value.flatten() for name, value in whole_state(run, step).items() if "weights/" in name])


def assert_same_run(ours, theirs, step=6):
    """Kernels that add in any order keep two GPU runs from agreeing bit for bit."""
    losses = [[json.loads(line)["loss"] for line in (run / "log.jsonl").open()] for run in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert relative_error(raw_weights(ours, step), raw_weights(theirs, step)) < 1e-3
    averages = [whole_state(run, step)["conv_out.weight"] for run in (ours, theirs)]
    assert relative_error(*averages) < 1e-2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01), (torch.float16, 2e-3)])
def test_kernels_match_float64(dtype, tolerance):
    import kernel_checks

    kernel_checks.check_layers("cuda", dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("fused", [True, False])
def test_outputs_and_gradients_match_stock_on_the_cpu(dtype, tolerance, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(support, "runs_fused", lambda device: False)
    unet = randomise(create_unet("small"))
    x, t = torch.randn(4, 3, 32, 32, generator=seeded()), torch.tensor([0, 10, 500, 999])
    expected = unet(x, t).sample
    wanted = torch.autograd.grad(expected.square().sum(), list(unet.parameters()))
    trainable, network = TrainableUNet(copy.deepcopy(unet).cuda(), dtype), Network(unet.cuda(), dtype)
    assert trainable.fused == network.rewritten == fused
    with exact_fp32(dtype, torch.device("cuda")):
        got = torch.autograd.grad(trainable(x.cuda(), t.cuda()).square().sum(), list(trainable.parameters()))
    assert relative_error(*(torch.cat([g.cpu().flatten() for g in side]) for side in (got, wanted))) < tolerance
    for turn in range(graphs.EAGER_CALLS + 2):
        output = network(x.roll(turn, 0).cuda(), t.roll(turn, 0))
        assert relative_error(output.cpu(), expected.roll(turn, 0)) < tolerance


@pytest.mark.parametrize("place", ["to", "enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_samples_match_the_cpus(place):
    pipe = make_pipeline(["cat", "dog"])
    if place != "enable_sequential_cpu_offload":
        pipe.tune([4], 16, precision="fp32")
    image = np.full((8, 8, 3), 0.3)
    mask = np.tri(8)
    jobs = [{}, {"sampler": "ddpm"}, {"sampler": "ddim", "guidance_scale": 2}, {"image": image, "mask_image": mask}]

    def samples():
        return np.stack([pipe(2, seeded(), 4, "np", precision="fp32", class_labels="dog", **job)[0] for job in jobs])

    expected = samples()
    getattr(pipe, place)(device="cuda")
    assert np.abs(samples() - expected).max() < 2e-3


def test_kept_graphs_follow_the_weights_and_hash_them_once(monkeypatch):
    pipe, hashed, fingerprint = make_pipeline().to("cuda"), [], inference.fingerprint
    monkeypatch.setattr(inference, "fingerprint", lambda unet: hashed.append(1) or fingerprint(unet))
    assert pipe.tune([4], 16)
    first, again = (pipe(2, seeded(), 4, "pt").images for _ in range(2))
    assert torch.equal(first, again) and len(hashed) == 1
    pipe.unet.cpu().cuda()
    torch.testing.assert_close(pipe(2, seeded(), 4, "pt").images, first)
    pipe.unet.conv_out.weight.data.neg_()
    assert relative_error(pipe(2, seeded(), 4, "pt").images, first) > 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"class_conditional": True, "gradient_accumulation_steps": 2, "adam_weight_decay": 0.1},
        {"recipe": "paper", "ema_max_decay": 0.5, "loss": "bound"},
        {"prediction_type": "epsilon", "loss": "hybrid"},
    ],
    ids=str,
)
def test_graphs_train_as_eager_steps_do_and_resume(options, pictures, tmp_path, monkeypatch):
    options = STEADY | options
    train(quick_config(pictures, tmp_path / "graphed", checkpointing_steps=4, **options))
    resumed = tmp_path / "resumed"
    train(quick_config(pictures, resumed, max_train_steps=2, **options))
    steps, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self, *at: steps.append(at[0]) or step(self, *at))
    train(quick_config(pictures, resumed, resume_from_checkpoint="latest", **options))
    assert steps == [3, 4, 5, 6]
    assert_same_run(resumed, tmp_path / "graphed")
    train(quick_config(pictures, tmp_path / "eager", gradient_checkpointing=True, **options))
    assert_same_run(tmp_path / "eager", tmp_path / "graphed")


@pytest.mark.parametrize("options", [{}, {"mixed_precision": "fp16"}, {"compile": True}], ids=str)
def test_learns_a_colour(options, tmp_path):
    (tmp_path / "data").mkdir()
    Image.new("RGB", (8, 8), (230, 40, 120)).save(tmp_path / "data/only.png")
    train(quick_config(tmp_path / "data", tmp_path / "run", max_train_steps=120, **options))
    colour = load_pipeline(tmp_path / "run")(4, seeded(), 10, "np").images.mean((0, 1, 2)) * 255
    assert colour.tolist() == pytest.approx([230, 40, 120], abs=15)


def test_a_replayed_step_never_waits_for_the_gpu_and_skips_a_bad_gradient(pictures, tmp_path, monkeypatch):
    step, states = Stepper.step, {}

    def watched(self, number, *at):
        if number == 5:
            self.graphed.flat[0] = torch.nan
        torch.cuda.set_sync_debug_mode("error" if number > graphs.EAGER_CALLS + 2 else "default")
        try:
            result = step(self, number, *at)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        tensors = self.updater.state_dict() | dict(enumerate(self.updater.averages))
        states[number] = {name: value.clone() for name, value in tensors.items() if name != "bad_streak"}
        return result

    monkeypatch.setattr(Stepper, "step", watched)
    train(quick_config(pictures, tmp_path, adam_weight_decay=0.1))
    torch.testing.assert_close(states[5], states[4], rtol=0, atol=0)
    assert not torch.equal(states[6][0], states[5][0])


def test_two_processes_do_what_two_passes_do(pictures, tmp_path):
    """NCCL needs a GPU for each process, so on a single one they share it through Gloo."""
    program = tmp_path / "program.py"
    sharing = "import os, torch; os.environ['LOCAL_RANK'] = '0'; torch.distributed.init_process_group('gloo')\n"
    program.write_text(sharing * (torch.cuda.device_count() == 1) + (ROOT / "examples/train.py").read_text())
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    python(*launcher, program, *quick_flags(pictures, tmp_path / "two", **STEADY))
    train(quick_config(pictures, tmp_path / "one", gradient_accumulation_steps=2, **STEADY))
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("kind", ["augmented", "paired", "latent"])
def test_each_kind_of_model_trains_samples_and_teaches(kind, small_autoencoder, small_dino, tmp_path, monkeypatch):
    monkeypatch.setattr(augmentation, "FIRST_EPOCH", 0.1)
    monkeypatch.setattr(guides, "FIRST_STEP", 2)
    data = write_pictures(tmp_path / "data", 72, (16, 16))
    options = (
        {
            "augmented": {},
            "paired": {"condition_from": "grey"},
            "latent": {"autoencoder": small_autoencoder, "dinov2_model": small_dino, "resolution": 16},
        }[kind]
        | STEADY
        | {"dropout": None, "max_train_steps": 12}
    )
    train(quick_config(data, tmp_path / "graphed", **options))
    train(quick_config(data, tmp_path / "eager", gradient_checkpointing=True, **options))
    assert_same_run(tmp_path / "graphed", tmp_path / "eager", 12)
    conditions = {"condition_image": data} if kind == "paired" else {}
    config = DistillConfig(output_dir=tmp_path / "student", max_train_steps=5, train_batch_size=4, **conditions)
    distill(tmp_path / "graphed", config)
    given = {"condition_image": data / "000.png"} if kind == "paired" else {}
    for model in ("graphed", "student"):
        pipes = [load_pipeline(tmp_path / model, device=device) for device in ("cpu", "cuda")]
        assert model == "student" or pipes[0].guide
        np.testing.assert_allclose(
            *(pipe(2, seeded(), 5, "np", precision="fp32", **given)[0] for pipe in pipes), atol=5e-3
        )


@pytest.fixture
def cap_memory():
    """Leave this process only so many more bytes."""

    def cap(extra):
        graphs.release_graphs()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + extra) / torch.cuda.mem_get_info()[1]
        )

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("step", [2, 3, 5], ids=["eager", "capture", "later"])
def test_a_run_that_runs_out_of_memory_goes_on_unchanged(step, cap_memory, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    data = write_pictures(tmp_path / "data", 8, (64, 64))
    options = STEADY | {"train_batch_size": 128, "dropout": 0.0, "augment": False, "max_train_steps": 8}
    train(quick_config(data, tmp_path / "roomy", **options))
    at_step(monkeypatch, step, lambda: cap_memory(600e6))
    train(quick_config(data, tmp_path / "tight", **options))
    assert "To fit the memory, each batch of 128 runs in" in caplog.text
    assert_same_run(tmp_path / "tight", tmp_path / "roomy", 8)


def test_graphs_share_their_memory_and_a_finished_run_keeps_none(pictures, tmp_path):
    gc.collect()
    graphs.release_graphs()
    x, kept, reserved = torch.ones(2**20, device="cuda"), [], []
    for factor in (2.0, 3.0):
        kept.append(graph := graphs.Graph(x.device))
        for _ in range(graphs.EAGER_CALLS + 1):
            assert graph.run(lambda x, factor=factor: (x.repeat(64) * factor).mean(), x) == factor
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[1] - reserved[0] < 2**26
    train(quick_config(pictures, tmp_path))
    assert not graphs._recordings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loop_of_ones_own_learns_under_autocast_and_loss_scaling(dtype):
    torch.manual_seed(0)
    unet = create_unet("tiny", 8)
    model, optimizer, scaler = optimize_unet(unet).cuda(), create_optimizer(unet), torch.amp.GradScaler()
    images, scheduler, losses = torch.full((16, 3, 8, 8), 0.5, device="cuda"), DDPMScheduler(), []
    for _ in range(60):
        with torch.autocast("cuda", dtype):
            losses.append(training_loss(model, scheduler, images))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert sum(losses[-5:]) < sum(losses[:5]) / 4
