"""Other people's machines: accelerators, launchers and file systems."""

import errno
import gc
import os
import stat
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import ROOT, WEIGHTS, assert_identical, python, quick_config, read, two_processes, whole_state

from ddpm_hf import InputError, load_pipeline, train
from ddpm_hf.runtime import devices, graphs
from ddpm_hf.runtime.graphs import Splitter


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs the slot of a real accelerator")
@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch takes no devices written in Python",
)
def test_the_accelerators_branches_on_a_pretend_device():
    words = ["-m", "pytest", "-p", "pretend_device", "-q", "-x", "--tb=short", "on_pretend_device.py"]
    done = python(*words, cwd=ROOT / "tests", check=False)
    assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 0), torch.float32), ((7, 5), torch.float16), ((9, 0), torch.bfloat16)]
)
def test_each_card_gets_its_fastest_precision(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.compute_dtype("auto", torch.device("cuda")) == dtype


def test_a_device_that_is_not_there_is_named(pictures, tmp_path):
    with pytest.raises(InputError, match="device='gpu'"):
        train(quick_config(pictures, tmp_path, device="gpu"))


@pytest.mark.warns("^Cannot compile")
def test_a_failed_compilation_falls_back_and_takes_none_of_the_runs_time(
    pictures, finished_run, tmp_path, monkeypatch, caplog
):
    clock = SimpleNamespace(now=0.0)

    def broken(*inputs):
        clock.now += 1000
        raise RuntimeError("Python.h: No such file or directory")

    def perf_counter():
        clock.now += 0.01
        return clock.now

    monkeypatch.setattr(
        "ddpm_hf.training.trainer.time", SimpleNamespace(monotonic=lambda: 0, perf_counter=perf_counter)
    )
    monkeypatch.setattr(torch, "compile", lambda network, dynamic: broken)
    assert train(quick_config(pictures, tmp_path, compile=True, max_train_minutes=1)).seconds < 1
    assert "Python.h" in caplog.text
    assert_identical(whole_state(tmp_path, 6), whole_state(finished_run, 6))


@pytest.mark.slow
def test_every_process_stops_together_and_returns_to_a_finished_model(pictures, tmp_path):
    """Each line is one string, since the launcher turns buffering off and the processes' words would mix."""
    (tmp_path / "program.py").write_text(f"""
import atexit, os, torch.distributed, ddpm_hf
atexit.register(lambda: print("group " + str(torch.distributed.is_initialized())))
class Stop(ddpm_hf.TrainCallback):
    def on_step_end(self, state):
        state.should_stop = state.step == 3
folder = {str(tmp_path / "run")!r}
result = ddpm_hf.train(ddpm_hf.TrainConfig(train_data_dir={str(pictures)!r}, output_dir=folder), callbacks=[Stop()])
print("steps %d %s" % (result.steps, os.path.exists(folder + "/samples.png")))
ddpm_hf.distill(folder, ddpm_hf.DistillConfig(output_dir=folder + "-3", max_train_steps=2, train_batch_size=2))
""")
    output = two_processes(tmp_path / "program.py").stdout
    assert output.count("steps 3 True") == output.count("group False") == 2
    assert load_pipeline(tmp_path / "run-3").student_steps == 3


def test_a_file_system_that_cannot_sync_a_folder(pictures, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert train(quick_config(pictures, tmp_path / "run", max_train_steps=1, cache_dir=tmp_path)).steps == 1


def test_a_mapped_model_is_replaced_as_windows_allows(run, pictures, monkeypatch):
    mapped = (run / WEIGHTS).stat().st_ino
    replace = Path.replace

    def refusing(self, target):
        if target.exists() and target.stat().st_ino == mapped:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", refusing)
    with (run / WEIGHTS).open("rb"):
        train(quick_config(pictures, run, max_train_steps=7, resume_from_checkpoint="latest"))
    assert (run / WEIGHTS).read_bytes() == (run / "checkpoint-7" / WEIGHTS).read_bytes()


def test_changed_pictures_get_a_cache_of_their_own_and_the_old_one_goes(tmp_path):
    from support import write_pictures

    files = []
    for seed in (0, 1):
        data = write_pictures(tmp_path / "data", 2, seed=seed)
        files.append(Path(read(train_data_dir=data, cache_dir=tmp_path).rows.filename))
    assert files[0] != files[1] and [file.exists() for file in files] == [False, True]


@pytest.mark.warns("no kernels for this GPU")
def test_a_card_that_pytorch_has_no_kernels_for_is_not_chosen(monkeypatch):
    def launch(*size, device):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch, "ones", launch)
    assert devices.best_device().type == "cpu"
    with pytest.raises(InputError, match="no kernel image"):
        devices.find_device("cuda")


@pytest.mark.parametrize(("release", "limits"), [("6.6.87.2-microsoft-standard-WSL2", [0.75]), ("6.8.0-generic", [])])
def test_memory_is_limited_where_the_driver_would_spill(release, limits, monkeypatch):
    asked = []
    monkeypatch.setattr("platform.release", lambda: release)
    monkeypatch.setattr(torch, "ones", lambda *size, device: SimpleNamespace(device=torch.device(device, 0)))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, device: asked.append(share))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5, 8))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1)
    assert devices.find_device("cuda").type == "cuda" and asked == limits


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "Triton Error [CUDA]: out of memory",
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    ],
)
def test_each_librarys_words_for_running_out_shrink_the_batch(message):
    def double(x):
        if len(x) > 2:
            raise RuntimeError(message)
        return 2 * x

    assert Splitter().run(double, torch.arange(7)).tolist() == list(range(0, 14, 2))


def test_graphs_share_a_pool_record_without_collections_and_again_after_a_release(monkeypatch):
    captures, cuda = [], MagicMock()
    cuda.CUDAGraph.side_effect = MagicMock
    cuda.graph.side_effect = lambda graph, pool, **rest: captures.append((graph, pool, gc.isenabled())) or nullcontext()
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=cuda, clone=torch.clone, empty_like=torch.empty_like))
    monkeypatch.setattr(graphs, "_side_stream", MagicMock())
    first, second = (graphs.Graph(torch.device("cpu")) for _ in range(2))
    for graph in [first, second] * (graphs.EAGER_CALLS + 2):
        graph.run(torch.neg, torch.ones(2))
    recorded = captures[0][0]
    assert [capture[1:] for capture in captures] == [(None, False), (recorded.pool(), False)] and gc.isenabled()
    assert recorded.replay.call_count == 2
    graphs.release_graphs()
    second.run(torch.neg, torch.ones(2))
    assert captures[2][1] is None and second.is_recorded and not first.is_recorded
    graphs.release_graphs()
