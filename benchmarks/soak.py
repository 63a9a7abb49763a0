"""End one run in every way, at random moments, and check that it reaches an unbroken run's bits.

python benchmarks/soak.py
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from ddpm_hf.cli.models import PICTURES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--exits", type=int, default=50)
args = parser.parse_args()
steps, chance = 40 * args.exits, random.Random(0)

# Each way out: the signal, and what is broken by then. All but a kill must save the last step that was taken.
EXITS = {
    "kill": (signal.SIGKILL, None),
    "Ctrl-C into a closed pipe": (signal.SIGINT, "pipe"),
    "closed terminal": (signal.SIGHUP, "pipe"),
    "SIGTERM, stderr on a full disk": (signal.SIGTERM, "stderr"),
    "SIGTERM, the log on a full disk": (signal.SIGTERM, "log"),
    "SIGTERM after failed previews": (signal.SIGTERM, "previews"),
}
FAILING_PREVIEWS = (
    "import sys; from ddpm_hf.cli import main; from ddpm_hf.training import task, trainer; "
    "task.sample_grid = None; trainer.FIRST_PREVIEW_SECONDS = 0; sys.exit(main())"
)


def command(folder, *more, program=("-m", "ddpm_hf")):
    flags = "--model tiny --resolution 8 --dropout 0.1 --train_batch_size 8 --resume_from_checkpoint latest"
    flags += f" --max_train_steps={steps} --logging_steps=1 --checkpoints_total_limit=1 --no-tune"
    return [sys.executable, *program, "train", PICTURES, *flags.split(), f"--output_dir={folder}", *more]


def final_bytes(folder):
    return [path.read_bytes() for path in sorted((folder / f"checkpoint-{steps}").rglob("*.safetensors"))]


def saved_step(folder):
    config = folder / "unet/config.json"
    return json.loads(config.read_text())["_ddpm_hf"]["training"]["steps"] if config.exists() else 0


def logged_step(log):
    lines = log.read_text().split("\n")[:-1] if log.is_file() else []
    return json.loads(lines[-1])["step"] if lines else 0


def run_and_end(folder, number, fault):
    """Returns the last step that the run is known to have taken."""
    log, every = folder / "log.jsonl", 1 if number == signal.SIGKILL else steps
    program = ("-c", FAILING_PREVIEWS) if fault == "previews" else ("-m", "ddpm_hf")
    words, before = command(folder, f"--checkpointing_steps={every}", program=program), logged_step(log)
    with open("/dev/full", "w") as full:
        output = full if fault == "stderr" else subprocess.PIPE
        with subprocess.Popen(words, stdout=output, stderr=subprocess.STDOUT) as process:
            while process.poll() is None and (taken := logged_step(log)) <= before:
                time.sleep(0.01)
            if fault == "pipe":
                process.stdout.close()
            if fault == "log":
                (folder / "full").symlink_to("/dev/full")
                (folder / "full").replace(log)
            time.sleep(chance.uniform(0, 0.4))
            process.send_signal(number)
            process.wait()
    if process.returncode not in (-signal.SIGKILL, 128 + number):
        raise SystemExit(f"the run ended with {process.returncode}")
    if fault == "log":
        log.unlink()
    return max(taken, logged_step(log))


with tempfile.TemporaryDirectory() as temporary:
    whole, broken = Path(temporary, "whole"), Path(temporary, "broken")
    subprocess.run(command(whole), check=True, capture_output=True)
    counts = Counter()
    for turn in range(args.exits):
        name = "kill" if turn % 2 else list(EXITS)[1 + turn // 2 % (len(EXITS) - 1)]
        taken = run_and_end(broken, *EXITS[name])
        counts[name] += 1
        counts["kills during a write"] += any(broken.glob(".ddpm-hf/*-partial/*"))
        if name != "kill" and saved_step(broken) < taken:
            raise SystemExit(f"{name}: step {taken} was taken, but {saved_step(broken)} saved")
    subprocess.run(command(broken, f"--checkpointing_steps={steps}"), check=True, capture_output=True)
    same = final_bytes(broken) == final_bytes(whole) != []
    print(f"{dict(counts)}; identical at step {steps}: {same}")
    sys.exit(not same)
