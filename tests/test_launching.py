"""The trainer on Accelerate: a caller's own, the launcher's settings, and several processes and machines."""

import io
import json
import os
import socket
import subprocess
import sys

import datasets
import psutil
import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from PIL import Image
from support import ROOT, assert_identical, python, quick_config, quick_flags, two_processes, whole_state

from ddpm_hf import DistillConfig, InputError, TrainCallback, distill, train
from ddpm_hf.runs.checkpoints import read_state

LATEST = {"resume_from_checkpoint": "latest"}
SCRIPT = ROOT / "examples/train.py"
EXACT = {"mixed_precision": "no", "optimizer": "adam", "dropout": 0.1}


class Recorder(GeneralTracker):
    name, requires_logging_directory, tracker = "recorder", False, None

    def __init__(self):
        super().__init__()
        self.settings, self.steps, self.starts, self.is_finished = None, [], 0, False

    def start(self):
        self.starts += 1

    def store_init_configuration(self, values):
        self.settings = values

    def log(self, values, step=None):
        self.steps += [step] * ("loss" in values)

    def finish(self):
        self.is_finished = True


def test_a_callers_accelerator_counts_as_flags_and_stays_theirs(pictures, tmp_path):
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2, log_with=(tracker := Recorder()))
    result = train(
        quick_config(pictures, tmp_path / "given", logging_steps=3, hub_token="hf_x"), accelerator=accelerator
    )
    train(quick_config(pictures, tmp_path / "flags", mixed_precision="bf16", gradient_accumulation_steps=2))
    assert_identical(whole_state(tmp_path / "given", 6), whole_state(tmp_path / "flags", 6))
    assert result.pipeline is result.pipeline and result.pipeline.info.history.precision == "bf16"
    assert tracker.settings["train_batch_size"] == 8 and "hf_x" not in str(tracker.settings)
    config = DistillConfig(output_dir=tmp_path / "student", max_train_steps=1, train_batch_size=2)
    distill(result.output_dir, config, accelerator=accelerator)
    assert read_state(tmp_path / "student/checkpoint-1")["settings"]["gradient_accumulation_steps"] == 2
    assert (tracker.steps, tracker.starts, tracker.is_finished) == ([3, 6, 1], 1, False)
    with pytest.raises(InputError, match="trackers of its own"):
        train(quick_config(pictures, tmp_path / "both", logger="tensorboard"), accelerator=accelerator)
    assert not list(tmp_path.glob("given/logs")) and not accelerator._models


def test_a_config_that_contradicts_the_accelerator_is_refused_but_its_defaults_yield(pictures, tmp_path):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    with pytest.raises(InputError, match="gradient_accumulation_steps=3 is given, but Accelerate is set to 2"):
        train(quick_config(pictures, tmp_path, gradient_accumulation_steps=3), accelerator=accelerator)
    config = quick_config(pictures, tmp_path, mixed_precision="bf16", logger="tensorboard", tracker_project_name="pets")
    assert train(config, accelerator=accelerator).pipeline.info.history.precision == "bf16"
    assert list(tmp_path.glob("logs/pets/events*")) and not accelerator.trackers and not accelerator.log_with
    with pytest.raises(InputError, match="also names a folder"):
        quick_config(pictures, tmp_path, tracker_project_name="../pets")


@pytest.mark.slow
def test_wandb_gets_the_project_the_name_and_the_samples(pictures, tmp_path):
    (tmp_path / "wandb-1.0.dist-info").mkdir()
    (tmp_path / "wandb-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: wandb\nVersion: 1.0\n")
    (tmp_path / "wandb.py").write_text("""
import json, types
def note(*what):
    print(json.dumps(what, default=str), file=open("calls", "a"), flush=True)
def init(**options):
    note("init", options)
    log = lambda values, step=None: note("log", sorted(values), step)
    return types.SimpleNamespace(log=log, finish=lambda: note("finish"))
def log(values, step=None):
    note("log", sorted(values), step)
Image = lambda image: image.shape
config = types.SimpleNamespace(update=lambda values, **options: note("config", values["seed"]))
""")
    flags = quick_flags(pictures, "run", logger="wandb", run_name="first", tracker_project_name="pets", seed=3)
    python("-m", "ddpm_hf", "train", *flags, cwd=tmp_path)
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    assert calls[:2] == [["init", {"project": "pets", "name": "first"}], ["config", 3]] and calls[-1] == ["finish"]
    assert ["log", ["samples"], 6] in calls and "loss" in calls[2][1]


@pytest.mark.parametrize(
    ("variable", "value", "name"),
    [
        ("ACCELERATE_MIXED_PRECISION", "fp8", "fp8"),
        ("ACCELERATE_USE_FSDP", "true", "FSDP"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed"),
        ("ACCELERATE_USE_MEGATRON_LM", "true", "Megatron"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG", "true", "parallelism config"),
        ("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", "true", "regional"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "2", "gradient_accumulation_steps"),
        ("OMPI_COMM_WORLD_SIZE", "2", "would not be synchronised"),
    ],
)
def test_what_the_launcher_asks_in_vain_is_refused_by_name(variable, value, name, run, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=name):
        train(quick_config(pictures, tmp_path / "new"))
    assert not (tmp_path / "new").exists()


def test_the_launchers_dynamo_backend_and_precision_are_used(pictures, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "compile", lambda network, **options: asked.append(options["backend"]) or network)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "AOT_EAGER")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    result = train(quick_config(pictures, tmp_path, max_train_steps=1, num_threads=torch.get_num_threads()))
    assert asked == ["aot_eager"] and result.pipeline.info.history.precision == "fp16"
    with pytest.raises(InputError, match="compile=False is given"):
        train(quick_config(pictures, tmp_path / "other", compile=False))


def test_a_checkpoint_holds_a_callbacks_state_of_its_own_step(pictures, tmp_path):
    class CopyGuard(TrainCallback):  # a name that our own state has too
        def on_step_end(self, state):
            self.step = state.step

        def state_dict(self):
            return {"step": torch.tensor(self.step)}

    train(quick_config(pictures, tmp_path, checkpointing_steps=3), callbacks=[CopyGuard()])
    assert whole_state(tmp_path, 3)["callbacks/CopyGuard.1/step"] == 3


@pytest.mark.slow
def test_all_processes_hold_the_same_weights_after_every_step_on_both_paths(pictures, tmp_path):
    (tmp_path / "program.py").write_text(f"""
import os, torch, ddpm_hf
from accelerate.utils import gather_object
from ddpm_hf.models.execution import fingerprint
from ddpm_hf.runtime.graphs import Graph
from ddpm_hf.training import step
take, seen = step.Stepper.step, []
def watched(self, *position):
    result = take(self, *position)
    weights = gather_object([(fingerprint(self.task.network), fingerprint(self.task.pipeline.unet))])
    seen.append((self.graphed is not None, len(set(weights))))
    return result
step.Stepper.step = watched
Graph.run = lambda self, function, *inputs: function(*inputs)
for is_graphed in (False, True):
    step.can_record = lambda task: is_graphed
    torch.manual_seed(int(os.environ["RANK"]))
    unet = ddpm_hf.create_unet("tiny", 8)
    unet.conv_in.requires_grad_(False)
    folder = {str(tmp_path)!r} + f"/{{is_graphed}}"
    config = ddpm_hf.TrainConfig(train_data_dir={str(pictures)!r}, output_dir=folder, max_train_steps=2)
    ddpm_hf.train(config, unet=unet)
assert seen == [(False, 1)] * 2 + [(True, 1)] * 2, seen
""")
    two_processes(tmp_path / "program.py")
    assert (tmp_path / "True/checkpoint-2").exists()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_two_machines(commands, homes, envs=({}, {})):
    """Returns the first one's exit code and output. Each has its own cache, and its own folder to work in."""
    machines = []
    for command, home, env in zip(commands, homes, envs):
        home.mkdir(exist_ok=True)
        env = os.environ | {"HF_HOME": str(home / "cache"), "GLOO_SOCKET_IFNAME": "lo"} | env
        with (home / "output").open("w") as output:
            words = [sys.executable, *map(str, command)]
            machines.append(subprocess.Popen(words, env=env, cwd=home, stdout=output, stderr=subprocess.STDOUT))
    try:
        if machines[0].wait(200) == 0:
            assert machines[1].wait(60) == 0
    finally:
        for machine in machines:
            if machine.poll() is None:
                for process in (*psutil.Process(machine.pid).children(recursive=True), machine):
                    process.kill()
                machine.wait()
    return machines[0].returncode, (homes[0] / "output").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_machines_with_nothing_shared_survive_a_kill_and_equal_accumulation(pictures, tmp_path):
    (tmp_path / "program.py").write_text("""
import os, signal, sys, ddpm_hf.cli
from ddpm_hf.training.step import Stepper
take = Stepper.step
def doomed(self, step, *rest):
    if step == 5 and os.path.exists("run") and not os.path.exists("killed"):
        open("killed", "w").close()
        while not os.path.exists("run/checkpoint-3"):
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    return take(self, step, *rest)
Stepper.step = doomed
sys.exit(ddpm_hf.cli.main(["train", *sys.argv[1:]]))
""")
    homes = [tmp_path / "first", tmp_path / "second"]
    flags = quick_flags(pictures, "run", checkpointing_steps=3, **EXACT, **LATEST)
    for is_killed in (True, False):
        launcher = "-m accelerate.commands.launch --multi_gpu --num_machines 2 --num_processes 2 --same_network"
        words = f"{launcher} --main_process_ip 127.0.0.1 --main_process_port {free_port()} --machine_rank".split()
        code, output = on_two_machines([[*words, rank, tmp_path / "program.py", *flags] for rank in (0, 1)], homes)
        assert (code != 0) == is_killed, output[-3000:]
    assert "Resuming from run/checkpoint-3" in output and not (homes[1] / "run").exists()
    train(quick_config(pictures, tmp_path / "alone", gradient_accumulation_steps=2, **EXACT))
    torch.testing.assert_close(
        whole_state(homes[0] / "run", 6), whole_state(tmp_path / "alone", 6), atol=2e-5, rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_mpis_variables_start_a_group_whose_processes_must_have_the_same_data(pictures, tmp_path):
    group = {"OMPI_COMM_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    envs = [group | {"OMPI_COMM_WORLD_RANK": rank} for rank in "01"]
    commands = [[SCRIPT, *quick_flags(pictures / name, "run")] for name in ("cat", "dog")]
    code, output = on_two_machines(commands, [tmp_path / "first", tmp_path / "second"], envs)
    assert code == 2 and "on 2 x cpu" in output and "the processes have read different data" in output


@pytest.mark.slow
def test_from_a_hub_dataset_on_two_processes_to_a_model_that_stock_diffusers_opens(
    hub, pictures, tmp_path, monkeypatch
):
    images = [Image.open(path) for path in sorted(pictures.glob("*/*.png"))]
    datasets.Dataset.from_dict({"img": images}).to_parquet(table := io.BytesIO())
    hub.files["org/pictures"], hub.private["org/pictures"] = (
        {"data/train-00000-of-00001.parquet": table.getvalue()},
        False,
    )
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    flags = "--dataset_name org/pictures --push_to_hub --hub_model_id org/ddpm-cifar --max_train_steps 4"
    two_processes(SCRIPT, *flags.split())
    program = """
import sys
sys.modules["ddpm_hf"] = None
from diffusers import DiffusionPipeline
print(DiffusionPipeline.from_pretrained("org/ddpm-cifar")(num_inference_steps=5).images[0].size)
"""
    assert python("-c", program).stdout.strip() == "(8, 8)"
    card = hub.files["org/ddpm-cifar"]["README.md"].decode()
    assert "- org/pictures" in card and "| Steps | 4 at batch 32 |" in card
