"""`train` and `evaluate` as a researcher calls them."""

import copy
import dataclasses
import re

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, assert_identical, make_pipeline, python, quick_config, seeded, steps_of, whole_state

import ddpm_hf
from ddpm_hf import EvaluationConfig, InputError, SampleConfig, TrainCallback, evaluate, load_pipeline, train

LATEST = {"resume_from_checkpoint": "latest"}


@pytest.fixture(scope="module")
def images(pictures):
    return [Image.open(path).convert("RGB") for path in sorted(pictures.glob("*/*.png"))]


class Pairs(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __init__(self, images):
        self.images, self.reads = images, 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor(np.array(self.images[index])).permute(2, 0, 1) / 255, torch.tensor(index // 10)


def table_of(images):
    features = datasets.Features(picture=datasets.Image(), kind=datasets.ClassLabel(names=["cat", "dog"]))
    return datasets.Dataset.from_dict({"picture": images, "kind": [0] * 10 + [1] * 10}, features)


def upside_down(batch):
    return batch | {"picture": [picture.rotate(180) for picture in batch["picture"]]}


HOLDERS = {
    "list": lambda images: images,
    "array": np.stack,
    "tensor in [-1, 1]": lambda images: torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1,
    "generator": lambda images: (image for image in images),
    "torch dataset": Pairs,
    "table": table_of,
    "table with a transform": lambda images: table_of([i.rotate(180) for i in images]).with_transform(upside_down),
    "stream": lambda images: table_of(images).to_iterable_dataset(),
    "splits": lambda images: datasets.DatasetDict(train=table_of(images)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_same_pixels_give_the_same_weights_and_resume(holder, images, finished_run, tmp_path):
    for steps in (2, 6):
        train(quick_config(None, tmp_path, max_train_steps=steps, **LATEST), dataset=HOLDERS[holder](images))
    assert_identical(whole_state(tmp_path, 6), whole_state(finished_run, 6))


def test_classes_come_with_the_data_which_is_read_once(images, pictures, tmp_path):
    options = {"class_conditional": True, "max_train_steps": 2}
    train(quick_config(pictures, tmp_path / "folder", **options))
    pairs = Pairs(images)
    named = [{"image": image, "label": "cat" if number < 10 else "dog"} for number, image in enumerate(images)]
    for number, dataset in enumerate([pairs, named, table_of(images), HOLDERS["stream"](images)]):
        train(quick_config(None, tmp_path / str(number), **options), dataset)
        assert load_pipeline(tmp_path / str(number)).class_names == ["cat", "dog"]
        assert_identical(whole_state(tmp_path / str(number), 2), whole_state(tmp_path / "folder", 2))
    assert pairs.reads == 20


def test_changed_pixels_are_other_data(images, tmp_path):
    array = np.stack(images)
    train(quick_config(None, tmp_path, max_train_steps=1), array)
    array[7, 3, 3, 0] ^= 1
    with pytest.raises(InputError, match="other data"):
        train(quick_config(None, tmp_path, **LATEST), array)


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (None, "pass dataset"),
        ("photos", "dataset_name"),
        (np.zeros((8, 8, 3), np.uint8), "array of pictures"),
        ([], "empty"),
        ([1, 2], "item 0"),
        (torch.utils.data.DataLoader([0]), "DataLoader"),
        (np.full((4, 8, 8), np.nan), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_data_is_refused_without_a_word_of_flags(dataset, cause, tmp_path):
    with pytest.raises(InputError, match=cause) as caught:
        train(quick_config(None, tmp_path / "run"), dataset)
    assert "--" not in str(caught.value) and not (tmp_path / "run").exists()


def test_no_message_below_the_command_line_spells_out_a_flag():
    sources = [path for path in (ROOT / "src/ddpm_hf").rglob("*.py") if "cli" not in path.parts]
    raised = [text for path in sources for text in re.findall(r"Error\((?:\s*f?\".*\n)+", path.read_text())]
    assert len(raised) > 100 and not [text for text in raised if re.search(r"--[a-z]", text)]


def test_evaluate_and_sample_take_what_is_in_memory(pipe, images, pictures, tmp_path):
    given = evaluate(pipe, EvaluationConfig(metrics="bpd", num_images=20), dataset=iter(images))["bpd"]
    named = evaluate(pipe, EvaluationConfig(metrics="bpd", num_images=20, train_data_dir=pictures))["bpd"]
    assert given["value"] == named["value"]
    result = ddpm_hf.sample(pipe, SampleConfig(num_images=3, num_inference_steps=2, output_dir=tmp_path))
    assert len(list(tmp_path.glob("0*.png"))) == result.count == 3 and result.grid.exists()


def test_a_given_network_starts_from_its_weights_and_keeps_frozen_ones(pictures, tmp_path):
    unet = make_pipeline().unet
    unet.down_blocks.requires_grad_(False)
    before = copy.deepcopy(unet.state_dict())
    for steps, given in ((1, unet), (2, None), (3, None), (4, unet)):
        train(quick_config(pictures, tmp_path / "run", model=None, max_train_steps=steps, **LATEST), unet=given)
    train(quick_config(pictures, tmp_path / "whole", model=None, max_train_steps=4), unet=unet)
    assert_identical(whole_state(tmp_path / "run", 4), whole_state(tmp_path / "whole", 4))
    assert_identical(unet.state_dict(), before)
    trained = load_pipeline(tmp_path / "run").unet.state_dict()
    assert all(torch.equal(trained[name], before[name]) for name in before if name.startswith("down_blocks"))
    assert 0 < (trained["conv_out.weight"] - before["conv_out.weight"]).abs().max() < 0.05
    unet.conv_out.register_forward_hook(lambda *arguments: None)
    with pytest.raises(InputError, match="hooks"):
        train(quick_config(pictures, tmp_path / "hooked", model=None), unet=unet)


def test_a_given_loss_is_minimised_and_resumes_exactly(pictures, tmp_path):
    def towards_a_half(network, images, conditioning):
        t = torch.randint(len(network.scheduler), (len(images),))
        noisy = network.scheduler.add_noise(images, torch.randn_like(images), t)
        return (network(noisy, t, conditioning) - 0.5).square().mean((1, 2, 3))

    for name, steps in (("run", 7), ("run", 40), ("whole", 40)):
        train(quick_config(pictures, tmp_path / name, max_train_steps=steps, **LATEST), loss=towards_a_half)
    assert_identical(whole_state(tmp_path / "run", 40), whole_state(tmp_path / "whole", 40))
    output = load_pipeline(tmp_path / "run").unet(torch.randn(4, 3, 8, 8, generator=seeded()), 500).sample
    assert output.mean().item() == pytest.approx(0.5, abs=0.1)
    with pytest.raises(InputError, match="loss of your own"):
        train(quick_config(pictures, tmp_path / "run", max_train_steps=41, **LATEST))


class Recorder(TrainCallback):
    def __init__(self, stop_at=None):
        self.stop_at, self.events, self.count = stop_at, [], 0

    def on_train_begin(self, state):
        self.events.append(("begin", state.step))

    def on_step_end(self, state):
        self.count += 1
        state.pipeline(num_inference_steps=1)  # which draws from the default generator
        state.should_stop = state.step == self.stop_at

    def on_log(self, state):
        self.events.append(("log", state.step, state.logs["loss"] > 0))

    def on_preview(self, state):
        self.events.append(("preview", state.step, state.preview.mode))

    def on_checkpoint(self, state):
        self.events.append(("checkpoint", state.step, steps_of(state.checkpoint)))

    def on_train_end(self, state):
        self.events.append(("end", state.step, (state.output_dir / "samples.png").exists()))

    def state_dict(self):
        return {"count": torch.tensor(self.count)}

    def load_state_dict(self, tensors):
        self.count = int(tensors["count"])


def test_callbacks_see_every_event_stop_a_run_and_keep_their_state(pictures, finished_run, tmp_path):
    config = quick_config(pictures, tmp_path, checkpointing_steps=3, logging_steps=2, **LATEST)
    first, second = Recorder(stop_at=4), Recorder()
    assert train(config, callbacks=[first]).steps == 4
    assert first.events == [
        ("begin", 0),
        ("log", 2, True),
        ("checkpoint", 3, 3),
        ("log", 4, True),
        ("checkpoint", 4, 4),
        ("preview", 4, "RGB"),
        ("end", 4, True),
    ]
    assert train(config, callbacks=[second]).steps == second.count == 6 and second.events[0] == ("begin", 4)
    state = whole_state(tmp_path, 6)
    assert state.pop("callbacks/Recorder.0/count") == 6
    assert_identical(state, whole_state(finished_run, 6))


@pytest.mark.warns("^Saved at step")
@pytest.mark.parametrize("error", [AssertionError, ddpm_hf.RunError, SystemExit])
def test_an_error_in_a_callback_saves_the_run(error, pictures, tmp_path):
    class Broken(TrainCallback):
        def on_step_end(self, state):
            if state.step == 2:
                raise error

    with pytest.raises(error):
        train(quick_config(pictures, tmp_path), callbacks=[Broken()])
    assert steps_of(tmp_path) == 2


class Keeper(TrainCallback):
    def __init__(self, state):
        self.state_dict, self.loaded = state, None

    def load_state_dict(self, tensors):
        self.loaded = tensors


def test_a_callback_may_keep_any_tensors(pictures, tmp_path):
    shared = torch.ones(2, 3, requires_grad=True)
    state = {"best": torch.tensor(torch.inf), "last": torch.tensor(torch.nan), "a": shared, "b": shared.T}
    train(quick_config(pictures, tmp_path, max_train_steps=1), callbacks=[Keeper(lambda: state)])
    train(quick_config(pictures, tmp_path, max_train_steps=2, **LATEST), callbacks=[keeper := Keeper(dict)])
    torch.testing.assert_close(keeper.loaded, state, equal_nan=True)


@pytest.mark.warns("^Saved at step")
@pytest.mark.parametrize("steps", [2, 6], ids=["at the end", "on the way"])
@pytest.mark.parametrize(
    "state",
    [
        lambda: 1 / 0,
        lambda: None,
        lambda: {"a": "text"},
        lambda: {1: torch.ones(1)},
        lambda: {"a": torch.eye(2).to_sparse()},
    ],
    ids=["raises", "no dict", "no tensor", "no name", "sparse"],
)
def test_a_fault_in_a_callbacks_state_never_costs_the_weights(state, steps, finished_run, pictures, tmp_path):
    with pytest.raises(ddpm_hf.RunError, match="step 2 was saved without the state of Keeper"):
        train(quick_config(pictures, tmp_path, max_train_steps=steps, checkpointing_steps=2), callbacks=[Keeper(state)])
    train(quick_config(pictures, tmp_path, max_train_steps=6, **LATEST))
    assert_identical(whole_state(tmp_path, 6), whole_state(finished_run, 6))


@pytest.mark.slow
def test_the_callers_choice_of_tf32_neither_raises_nor_is_lost(pictures, tmp_path):
    program = f"""
import torch, ddpm_hf
from ddpm_hf.runtime.devices import exact_fp32
data = dict(train_data_dir={str(pictures)!r})
for choice in ("tf32", "ieee"):
    torch.backends.fp32_precision = choice
    before = torch.backends.cudnn.conv.fp32_precision
    config = ddpm_hf.TrainConfig(output_dir=choice, max_train_steps=1, mixed_precision="no", **data)
    ddpm_hf.load_pipeline(ddpm_hf.train(config).output_dir)(num_inference_steps=2, precision="fp32")
    assert torch.backends.cudnn.conv.fp32_precision == before
for choice in ("ieee", "tf32"):
    torch.backends.cudnn.conv.fp32_precision = choice
    with exact_fp32(torch.float32, torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    print(torch.backends.cudnn.conv.fp32_precision)
"""
    assert python("-c", program, cwd=tmp_path).stdout.split() == ["ieee", "tf32"]


@pytest.mark.slow
def test_a_notebook_may_make_its_own_accelerator_before_or_after(pictures, tmp_path):
    program = f"""
import accelerate, ddpm_hf
def run(name):
    ddpm_hf.train(ddpm_hf.TrainConfig(train_data_dir={str(pictures)!r}, output_dir=name, max_train_steps=1))
run("before")
own = accelerate.Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
run("after")
print(own.mixed_precision, own.gradient_accumulation_steps)
"""
    assert python("-c", program, cwd=tmp_path).stdout.split() == ["bf16", "4"]
    assert_identical(whole_state(tmp_path / "after", 1), whole_state(tmp_path / "before", 1))


@pytest.mark.parametrize("name", ddpm_hf.__all__)
def test_every_public_name_is_documented(name):
    public = getattr(ddpm_hf, name)
    is_generated = dataclasses.is_dataclass(public) and public.__doc__.startswith(f"{name}(")
    assert public.__doc__ and not is_generated and f"`{name}" in (ROOT / "docs/api.md").read_text()
