import copy
import itertools
import json
import types

import diffusers
import pytest
import torch
from safetensors.torch import load_file
from support import WEIGHTS, cli, make_pipeline, quick_config, quick_flags, refusal, seeded, whole_state, write_pictures

from ddpm_hf import DDPMPipeline, InputError, TrainConfig, create_unet, train
from ddpm_hf.runtime.graphs import Graph
from ddpm_hf.training import muon, optimizers
from ddpm_hf.training.denoising import DenoisingTask
from ddpm_hf.training.optimizers import ema_decay_at, learning_rate_at


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def settings_of(run, step):
    return json.loads((run / f"checkpoint-{step}/training_state.json").read_text())["settings"]


def test_export_is_the_average_in_fp32(finished_run):
    exported, state = load_file(finished_run / WEIGHTS), whole_state(finished_run, 6)
    assert all(value.dtype == torch.float32 and torch.equal(value, state[name]) for name, value in exported.items())
    assert not torch.equal(exported["conv_out.weight"], state["weights/conv_out.weight"])
    suffixes = {path.suffix for path in finished_run.rglob("*") if path.is_file()}
    assert suffixes <= {"", ".json", ".jsonl", ".md", ".png", ".safetensors"}


@pytest.mark.slow
def test_learns_a_picture_and_logs_it(tmp_path):
    from PIL import Image
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for split, red in (("train", 230), ("test", 231)):
        (tmp_path / "data" / split).mkdir(parents=True)
        Image.new("RGB", (8, 8), (red, 40, 120)).save(tmp_path / "data" / split / "only.png")
    result = train(
        quick_config(tmp_path / "data", tmp_path / "run", max_train_steps=100, logger="tensorboard", augment=False)
    )
    colour = DDPMPipeline.from_pretrained(tmp_path / "run")(4, seeded(), 10, "np").images.mean((0, 1, 2)) * 255
    assert colour.tolist() == pytest.approx([230, 40, 120], abs=15)
    log = log_of(tmp_path / "run")
    assert (log[0]["step"], log[0]["held_out_loss"] > 0.2) == (0, True)
    losses = [line["loss"] for line in log if "loss" in line]
    assert losses[-1] < losses[0] / 4 and log[-1]["held_out_loss"] == result.held_out_loss < 0.1
    events = EventAccumulator(str(tmp_path / "run/logs/ddpm-hf")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(10, 101, 10)) and events.Images("samples")
    assert cli("figure", "loss", tmp_path / "run", "--output", tmp_path / "loss.png")["files"]


def test_paper_recipe_is_a_plain_loop_with_the_papers_numbers(pictures, tmp_path, monkeypatch):
    """The draws are recorded, and replayed through stock diffusers and plain PyTorch."""
    draws, start, loss = [], [], DenoisingTask.loss

    def recording(self, network, batch):
        start.append(start[0] if start else copy.deepcopy(self.network.unet))
        draws.append(batch.rows[:3])
        return loss(self, network, batch)

    monkeypatch.setattr(DenoisingTask, "loss", recording)
    train(quick_config(pictures, tmp_path, recipe="paper", mixed_precision="no", lr_warmup_steps=4))
    unet, scheduler = start[0], diffusers.DDPMScheduler()
    average, adam = dict.fromkeys(unet.state_dict(), 0), torch.optim.Adam(unet.parameters())
    for number, (x0, t, noise) in enumerate(draws, 1):
        adam.param_groups[0]["lr"] = 2e-4 * min(1, number / 4)
        adam.zero_grad()
        (unet(scheduler.add_noise(x0, noise, t), t).sample - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        adam.step()
        average = {name: 0.9999 * average[name] + 0.0001 * value.double() for name, value in unet.state_dict().items()}
    state = whole_state(tmp_path, 6)
    for name, value in unet.state_dict().items():
        assert (state[f"weights/{name}"] - value).abs().mean() < 2e-6, name
        assert (state[name] - average[name] / (1 - 0.9999**6)).abs().mean() < 2e-6, name


def test_the_step_that_cuda_records_is_the_plain_step(pictures, tmp_path, monkeypatch):
    """Its flat gradients and its tensors for rates and timesteps, without the recording."""
    options = {"mixed_precision": "no", "class_conditional": True, "gradient_accumulation_steps": 2}
    options |= {"adam_epsilon": 1e-3, "adam_weight_decay": 0.1}
    train(quick_config(pictures, tmp_path / "plain", **options))
    calls = []
    monkeypatch.setattr("ddpm_hf.training.step.can_record", lambda task: True)
    monkeypatch.setattr(Graph, "run", lambda self, function, *inputs: calls.append(self) or function(*inputs))
    train(quick_config(pictures, tmp_path / "recorded", **options))
    assert len(calls) == 6 * 3 and len(set(calls)) == 2
    torch.testing.assert_close(
        whole_state(tmp_path / "recorded", 6), whole_state(tmp_path / "plain", 6), atol=1e-4, rtol=1e-3
    )


def test_paper_recipes_defaults(pictures, tmp_path):
    train(quick_config(pictures, tmp_path, recipe="paper", max_train_steps=1, train_batch_size=None))
    expected = {"train_batch_size": 128, "lr_warmup_steps": 5000, "random_flip": True, "loss": "simple"}
    assert expected.items() <= settings_of(tmp_path, 1).items()
    config = DDPMPipeline.from_pretrained(tmp_path).scheduler.config
    assert (config.variance_type, config.prediction_type, config.beta_end) == ("fixed_large", "epsilon", 0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"prediction_type": "mu", "variance_type": "learned_range"},
        {"prediction_type": "epsilon", "loss": "bound"},
        {"prediction_type": "epsilon", "loss": "hybrid"},
        {"prediction_type": "sample", "ddpm_beta_schedule": "squaredcos_cap_v2", "gradient_checkpointing": True},
        {"ddpm_num_steps": 200, "mixed_precision": "fp16"},
    ],
    ids=str,
)
def test_variants_train_and_export(options, pictures, tmp_path):
    train(quick_config(pictures, tmp_path, max_train_steps=3, **options))
    ours, stock = DDPMPipeline.from_pretrained(tmp_path), diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert ours.scheduler.alphas_cumprod[-1] < 1e-4 and log_of(tmp_path)[0]["loss"] > 0
    images = ours(1, seeded(), 5, "pt", sampler="ddpm", precision="fp32").images
    if options.get("prediction_type") == "mu":
        assert "cannot sample it" in (tmp_path / "README.md").read_text()
    else:
        expected = torch.from_numpy(stock(1, seeded(), 5, "np").images).permute(0, 3, 1, 2)
        torch.testing.assert_close(images, expected, atol=5e-3, rtol=0)


def rate(shape, warmup, step, progress):
    return learning_rate_at(TrainConfig(learning_rate=1.0, lr_scheduler=shape, lr_warmup_steps=warmup), step, progress)


def decay(step, **flags):
    return ema_decay_at(TrainConfig(**{"use_ema": True, "ema_max_decay": 0.9999} | flags), step)


@pytest.mark.parametrize("shape", ["linear", "cosine", "cosine_with_restarts", "polynomial", "constant"])
def test_rates_are_diffusers(shape):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    stock = diffusers.optimization.get_scheduler(shape, optimizer, num_warmup_steps=10, num_training_steps=50)
    for done in range(10, 50):
        assert rate(shape, 10, done + 1, done / 50) == pytest.approx(stock.lr_lambdas[0](done), abs=1e-6)


def test_ema_flags_mean_what_they_do_in_diffusers():
    stock = diffusers.EMAModel([], decay=0.99, use_ema_warmup=True, inv_gamma=2.0, power=0.7)
    for number in (1, 2, 50, 10**6):
        assert decay(number, ema_max_decay=0.99, ema_exponent=16, ema_inv_gamma=2.0, ema_power=0.7) == pytest.approx(
            stock.get_decay(number)
        )


@pytest.mark.parametrize("exponent", [5, 16])
def test_the_average_weights_steps_by_a_power_of_their_number(exponent):
    average = 0.0
    for step in range(1, 1001):
        average += (1 - decay(step, ema_exponent=exponent)) * (step - average)
    assert average == pytest.approx(1000 * (exponent + 1) / (exponent + 2), abs=1)


def test_the_papers_average_has_no_share_of_the_start_and_ends_at_its_decay():
    assert decay(1) == pytest.approx(0, abs=1e-9) and decay(800_000) == 0.9999
    assert decay(1, network="pretrained") == 0.9999 and decay(5, use_ema=False) == 0


@pytest.mark.parametrize("warmup", [20, 1000, 5000])
def test_the_rate_never_jumps(warmup):
    config = TrainConfig(learning_rate=1.0, lr_scheduler="inverse_sqrt", lr_warmup_steps=warmup)
    rates = torch.tensor([learning_rate_at(config, step, 0) for step in range(warmup, 20_001)])
    assert rates.diff().abs().max() < 1e-3 and rates[-1] == pytest.approx((max(1000, warmup) / 20_000) ** 0.5)


def test_muon_moves_a_kernel_along_its_gradients_orthogonal_factor():
    layer = torch.nn.Conv2d(4, 8, 3, bias=False)
    kernel = torch.nn.init.zeros_(layer.weight)
    kernel.grad = torch.randn(kernel.shape, generator=seeded())
    u, _, v = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
    muon.create_optimizer(layer, 1.0).step()
    assert torch.cosine_similarity(-kernel.flatten(), (u @ v).flatten(), dim=0) > 0.97
    assert float(kernel.detach().square().mean().sqrt()) == pytest.approx(muon.UPDATE_RMS, rel=0.3)


def test_minutes_end_a_run_and_its_schedule(pictures, tmp_path):
    options = {"max_train_steps": None, "lr_scheduler": "linear", "lr_warmup_steps": 0, "logging_steps": 1}
    result = train(quick_config(pictures, tmp_path, max_train_minutes=0.02, **options))
    log = log_of(tmp_path)
    assert result.seconds >= 1.2 and all(line["seconds"] < 1.2 for line in log[:-1])
    for before, line in zip(log, log[1:]):
        assert line["lr"] == pytest.approx(log[0]["lr"] * (1 - before["seconds"] / 1.2))


def test_a_command_line_for_diffusers_script_runs(tmp_path, capsys):
    create_unet("tiny", 8).save_config(tmp_path / "config")
    flags = f"""--train_data_dir {write_pictures(tmp_path / "data", 8, (9, 13))} --output_dir {tmp_path / "run"}
        --model_config_name_or_path {tmp_path / "config"} --overwrite_output_dir --cache_dir {tmp_path / "cache"}
        --resolution 8 --center_crop --random_flip --train_batch_size 2 --eval_batch_size 2 --dataloader_num_workers 1
        --num_epochs 2 --save_images_epochs 1 --save_model_epochs 1 --gradient_accumulation_steps 2 --learning_rate 1e-4
        --lr_scheduler cosine --lr_warmup_steps 1 --adam_beta1 0.95 --adam_beta2 0.999 --adam_weight_decay 1e-6
        --adam_epsilon 1e-8 --use_ema --ema_inv_gamma 1 --ema_power 0.75 --ema_max_decay 0.9999 --logger tensorboard
        --logging_dir boards --local_rank -1 --mixed_precision no --prediction_type sample --ddpm_num_steps 100
        --ddpm_num_inference_steps 3 --ddpm_beta_schedule linear --checkpointing_steps 1 --checkpoints_total_limit 2
        --resume_from_checkpoint latest --enable_xformers_memory_efficient_attention --preserve_input_precision"""
    assert cli("train", *flags.split())["steps"] == 4 and "xformers is not used" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "run").glob("*checkpoint-*")} == {"checkpoint-3", "checkpoint-4"}
    assert len(list((tmp_path / "run/previews").iterdir())) == 2 and (tmp_path / "run/boards").is_dir()


def test_bad_settings_stop_before_training(pictures, tmp_path, capsys):
    for options, cause in [({"resolution": 30}, "28 or 32"), ({"logger": "nonesuch"}, "--logger")]:
        assert cause in refusal(capsys, "train", *quick_flags(pictures, tmp_path, **options))
    with pytest.raises(InputError, match="train_batch_size"):
        quick_config(pictures, tmp_path, train_batch_size=0)


class TestFineTuning:
    def tuned(self, base, pictures, folder, **options):
        base.save_pretrained(folder / "base")
        train(
            quick_config(pictures, folder / "run", model=None, pretrained_model_name_or_path=folder / "base", **options)
        )
        return DDPMPipeline.from_pretrained(folder / "run")

    def test_keeps_the_process_and_starts_from_the_weights(self, pictures, tmp_path):
        base = make_pipeline(prediction_type="epsilon", beta_schedule="scaled_linear")
        tuned = self.tuned(base, pictures, tmp_path)
        assert torch.equal(tuned.scheduler.betas, base.scheduler.betas) and tuned.diffusion.prediction_type == "epsilon"
        assert 0 < (tuned.unet.conv_in.weight - base.unet.conv_in.weight).abs().max() < 0.01
        card = (tmp_path / "run/README.md").read_text()
        assert "| Fine-tuned from | a local model |" in card and str(tmp_path) not in card

    def test_an_unconditional_model_gains_classes_unchanged(self, pipe, pictures, tmp_path):
        tuned = self.tuned(pipe, pictures, tmp_path, class_conditional=True, learning_rate=0.0)
        assert tuned.class_names == ["cat", "dog"]
        options = {"output_type": "pt", "precision": "fp32"}
        torch.testing.assert_close(
            tuned(1, seeded(), 3, class_labels="dog", **options).images, pipe(1, seeded(), 3, **options).images
        )

    def test_another_target_is_a_named_conflict(self, pipe, pictures, tmp_path):
        with pytest.raises(InputError, match="prediction_type is epsilon"):
            self.tuned(pipe, pictures, tmp_path, prediction_type="epsilon")


@pytest.mark.slow
def test_classes_are_learnt(tmp_path):
    from PIL import Image

    for name in ("black", "white"):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("L", (8, 8), name).save(tmp_path / "data" / name / "only.png")
    train(quick_config(tmp_path / "data", tmp_path / "run", class_conditional=True, max_train_steps=120))
    pipe = DDPMPipeline.from_pretrained(tmp_path / "run")
    brightness = pipe(8, seeded(), 10, "np", class_labels=["black", "white"] * 4, guidance_scale=2).images.mean(
        (1, 2, 3)
    )
    assert (brightness > 0.5).tolist() == [False, True] * 4


def test_label_dropout_hides_its_share_of_the_classes(pictures, tmp_path, monkeypatch):
    rows, loss = [], DenoisingTask.loss

    def watched(self, network, batch):
        rows.append(batch.rows.conditioning.labels)
        return loss(self, network, batch)

    monkeypatch.setattr(DenoisingTask, "loss", watched)
    train(quick_config(pictures, tmp_path, class_conditional=True, label_dropout=0.3, train_batch_size=100))
    assert (torch.cat(rows).bincount() / 600).tolist() == pytest.approx([0.35, 0.35, 0.3], abs=0.05)


def test_fp16_scales_the_loss_and_backs_off_when_it_overflows(pictures, tmp_path, monkeypatch):
    options = {"logging_steps": 1, "max_train_steps": 2, "train_batch_size": 2}
    for precision in ("no", "fp16"):
        train(quick_config(pictures, tmp_path / precision, mixed_precision=precision, **options))
    exact, scaled = ([line["grad_norm"] for line in log_of(tmp_path / name)] for name in ("no", "fp16"))
    assert scaled == pytest.approx(exact, rel=0.02)
    assert float(whole_state(tmp_path / "fp16", 2)["loss_scale"]) == pytest.approx(2 ** (14 + 2 / 2000))
    monkeypatch.setattr(optimizers, "FP16_SCALE", 2.0**26)
    train(quick_config(pictures, tmp_path / "over", mixed_precision="fp16", **options | {"max_train_steps": 12}))
    skipped = sum(line["skipped_steps"] for line in log_of(tmp_path / "over"))
    scale = float(whole_state(tmp_path / "over", 12)["loss_scale"])
    assert 0 < skipped < 12 and scale == pytest.approx(2 ** (26 - skipped), rel=0.01)


def test_timed_checkpoints_come_every_ten_minutes_and_three_are_kept(pictures, tmp_path, monkeypatch):
    ticks = itertools.count(step=250.0)  # each step takes 250 s
    monkeypatch.setattr(
        "ddpm_hf.training.trainer.time", types.SimpleNamespace(monotonic=lambda: 0, perf_counter=lambda: next(ticks))
    )
    train(quick_config(pictures, tmp_path, max_train_steps=13, tune=False, save_images_epochs=100))
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-9", "checkpoint-12", "checkpoint-13"}


def test_the_recorded_step_that_runs_out_of_memory_is_split_and_taken_again(pictures, tmp_path, monkeypatch):
    options = {"mixed_precision": "no", "gradient_accumulation_steps": 2, "adam_epsilon": 1e-3}
    train(quick_config(pictures, tmp_path / "roomy", **options))
    sizes = []

    def run(graph, function, inputs):
        result = function(inputs)  # so that its gradients are in the buffer
        sizes.extend([len(inputs.rows.x0)] if isinstance(inputs, tuple) else [])
        if len(sizes) == 6 and sizes.append(None) is None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr("ddpm_hf.training.step.can_record", lambda task: True)
    monkeypatch.setattr(Graph, "run", run)
    train(quick_config(pictures, tmp_path / "tight", **options))
    assert sizes == [8] * 6 + [None] + [4] * 16
    torch.testing.assert_close(
        whole_state(tmp_path / "tight", 6), whole_state(tmp_path / "roomy", 6), atol=1e-4, rtol=1e-3
    )
