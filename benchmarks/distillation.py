"""Students beside their teacher and stock's best sampler: python benchmarks/distillation.py TEACHER DATA --output_dir D

Other flags go to `ddpm-hf distill`. Students that are already finished are only scored.
"""

import argparse
from functools import partial
from pathlib import Path

import diffusers
import peers
import torch
from judging import Judge, read
from measuring import DEVICE, print_header, run_python, side_by_side, table

from ddpm_hf import DDPMPipeline, load_pipeline

STOCK_COUNTS = (4, 5, 6, 8, 10, 14, 20)


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def on_stock_solver(pipe, karras):
    solver = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config, use_karras_sigmas=karras)
    return quiet(DDPMPipeline(**pipe.components | {"scheduler": solver}))


def scored(judge, pipe, steps, count):
    x = pipe(count, torch.Generator().manual_seed(0), steps, "pt").images
    return judge.scores(x * 2 - 1)


def speed(student, teacher, solver, steps):
    """How many times sooner the student has a batch. Latents are not decoded on either side."""
    rows = []
    for batch in (1, 16):
        rivals = {"stock bf16": peers.stock_bf16(teacher), "OpenVINO": peers.on_openvino(teacher, batch)}
        jobs = {"student": partial(student, batch, output_type="latent" if student.is_latent else "pt")}
        for name, rival in rivals.items():
            if rival:
                rival.scheduler = solver
                jobs[name] = partial(rival, batch, None, steps, "pt")
        times = side_by_side(jobs, rounds=10)
        ours = times.pop("student")
        rows += [[batch, 1000 * ours, name, 1000 * time, f"{time / ours:.1f}x"] for name, time in times.items()]
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("teacher")
    parser.add_argument("data", help="real pictures to compare with")
    parser.add_argument("--output_dir", type=Path, required=True, help="gets a folder for each student")
    parser.add_argument("--steps", type=int, nargs="+", default=[3, 2, 1])
    parser.add_argument("--samples", type=int, default=1000)
    args, flags = parser.parse_known_args()
    diffusers.logging.set_verbosity_error()
    print_header()
    teacher = quiet(load_pipeline(args.teacher, device=DEVICE))
    judge = Judge(read(args.data, teacher.picture_shape, 2000))
    score = partial(scored, judge, count=args.samples)
    best, recall = score(teacher, 20)
    rows, stock = [["teacher", 20, round(best), "", f"{recall:.2f}"]], {}
    for steps in args.steps:
        folder = args.output_dir / str(steps)
        words = ["--output_dir", folder, "--num_inference_steps", steps, "--resume_from_checkpoint=latest", *flags]
        run_python("-m", "ddpm_hf", "distill", args.teacher, *words)
        student = quiet(load_pipeline(folder, device=DEVICE))
        for name, pipe in (("teacher", teacher), ("student", student)):
            distance, recall = score(pipe, steps)
            rows.append([name, steps, round(distance), f"{distance / best - 1:+.0%}", f"{recall:.2f}"])
        for count in STOCK_COUNTS:
            for karras in (False, True):
                if (count, karras) not in stock:
                    stock[count, karras] = score(on_stock_solver(teacher, karras), count)[0]
            karras = stock[count, True] < stock[count, False]
            if stock[count, karras] <= distance:
                break
        table(
            f"The student of {steps} steps has {distance:.0f}; DPM-Solver++ has {stock[count, karras]:.0f} at {count}",
            ["Batch", "Student's ms", "Rival", "Rival's ms", "Sooner"],
            speed(student, teacher, on_stock_solver(teacher, karras).scheduler, count),
        )
    table(f"{args.samples} samples", ["", "Steps", "Distance", "Over the teacher's", "Recall"], rows)


if __name__ == "__main__":
    main()
