"""What the benchmarks share: clocks, peak memory, and the table."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import torch

from ddpm_hf.runtime.devices import best_device
from ddpm_hf.runtime.processes import Processes

DEVICE = best_device()
ALONE = Processes(DEVICE)


def seconds(job):
    began = time.perf_counter()
    job()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def side_by_side(jobs, rounds=3):
    """Each job's best time. They take turns, so that a noisy minute hits all alike; a first round warms up."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds + 1)]
    return {name: min(row[name] for row in times[1:]) for name in jobs}


def run_python(*words):
    """Run to the end; returns the peak resident memory in MB of the process or its largest child."""
    # Linux starts a child's peak at its parent's size, so a small process in between does the launching.
    relay = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # or `accelerate launch` gives peers one
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-c", relay, sys.executable, *map(str, words)]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=log)
        if done.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-3000:])
    return float(done.stdout)


def colour_spread(x):
    """How much the mean colour differs among pictures."""
    return float(x.mean((2, 3)).std(0).mean())


def processor():
    """The processor's name where Linux gives one, and the widest instructions that PyTorch uses on it."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def print_header():
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else processor()
    print(
        f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, diffusers {diffusers.__version__}"
    )


def table(title, columns, rows):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(
            "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )
