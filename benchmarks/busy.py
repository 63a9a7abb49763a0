"""A run's pace beside one busy process, and on a quiet machine: python benchmarks/busy.py"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from measuring import print_header, table

# GNU OpenMP's own number of spins, before an idle thread sleeps.
SETTINGS = {"ours": {}, "OpenMP's default": {"GOMP_SPINCOUNT": "300000"}}
PROGRAM = "import sys, ddpm_hf.cli; ddpm_hf.cli.main(['train', ddpm_hf.cli.models.PICTURES, *sys.argv[1:]])"


def steps_per_second(env, is_busy):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        if is_busy:
            cleanup.callback(cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        flags = [f"--output_dir={folder}", "--max_train_steps=30", "--logging_steps=1", "--eval_batch_size=1"]
        subprocess.run([sys.executable, "-c", PROGRAM, *flags], env=os.environ | env, capture_output=True, check=True)
        lines = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
        times = [line["seconds"] for line in lines if "seconds" in line][3:]
    return 1 / statistics.mean(later - earlier for earlier, later in pairwise(times))


def main():
    print_header()
    rows = [[name, *(steps_per_second(env, is_busy) for is_busy in (False, True))] for name, env in SETTINGS.items()]
    table("Steps a second of `tiny`", ["", "Quiet", "Beside one busy process"], rows)


if __name__ == "__main__":
    main()
