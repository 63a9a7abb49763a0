"""Students beside their teacher and stock's best sampler: python benchmarks/distillation.py TEACHER DATA --output_dir D

Other flags go to `ddpm-hf distill`. Students that are already finished are only scored.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import diffusers
import peers
import torch
from judging import Judge, read, save_grid
from measuring import DEVICE, print_header, run_python, side_by_side, table

from ddpm_hf import DDPMPipeline, load_pipeline

STOCK_COUNTS = (4, 6, 8, 12, 20)


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def on_stock_solver(pipe, karras):
    solver = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config, use_karras_sigmas=karras)
    return quiet(DDPMPipeline(**pipe.components | {"scheduler": solver}))


def scored(judge, pipe, steps, count, grid_file=None, **options):
    x = pipe(count, torch.Generator().manual_seed(0), steps, "pt", **options).images * 2 - 1
    if grid_file:
        save_grid(x, grid_file)
    return judge.scores(x)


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


def compare_speed(student, distance, teacher, stock_distance):
    """Against the fewest steps of stock's solver that match the student, or else the most that are tried."""
    for count in STOCK_COUNTS:
        karras = stock_distance(count, True) < stock_distance(count, False)
        if (reached := stock_distance(count, karras)) <= distance:
            break
    table(
        f"The student of {student.student_steps} steps has {distance:.0f}; DPM-Solver++ has {reached:.0f} at {count}",
        ["Batch", "Student's ms", "Rival", "Rival's ms", "Sooner"],
        speed(student, teacher, on_stock_solver(teacher, karras).scheduler, count),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("teacher")
    parser.add_argument("data", help="real pictures to compare with")
    parser.add_argument("--output_dir", type=Path, required=True, help="gets each student, and a grid for each row")
    parser.add_argument("--steps", type=int, nargs="+", default=[3, 2, 1])
    parser.add_argument("--teacher_steps", type=int, default=20)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--real", type=int, default=2000, help="how many real pictures")
    parser.add_argument("--skip_speed", action="store_true")
    args, flags = parser.parse_known_args()
    diffusers.logging.set_verbosity_error()
    print_header()
    for steps in args.steps:
        words = ["--output_dir", args.output_dir / str(steps), "--num_inference_steps", steps, *flags]
        run_python("-m", "ddpm_hf", "distill", args.teacher, "--resume_from_checkpoint=latest", *words)

    teacher = quiet(load_pipeline(args.teacher, device=DEVICE))
    score = partial(scored, Judge(read(args.data, teacher.picture_shape, args.real)), count=args.samples)
    stock_distance = cache(lambda count, karras: score(on_stock_solver(teacher, karras), count)[0])
    results = [
        ("teacher", args.teacher_steps, *score(teacher, args.teacher_steps, grid_file=args.output_dir / "0.png"))
    ]
    if teacher.guide:
        unguided = score(teacher, args.teacher_steps, autoguidance_scale=1)
        results.append(("teacher without its guide", args.teacher_steps, *unguided))
    for steps in args.steps:
        student = quiet(load_pipeline(args.output_dir / str(steps), device=DEVICE))
        distance, recall = score(student, steps, grid_file=args.output_dir / f"{steps}.png")
        results.append(("student", steps, distance, recall))
        if not args.skip_speed:
            compare_speed(student, distance, teacher, stock_distance)
    best = results[0][2]
    rows = [[name, steps, round(fd), f"{fd / best - 1:+.0%}", f"{recall:.2f}"] for name, steps, fd, recall in results]
    table(f"{args.samples} samples", ["", "Steps", "Distance", "Over the teacher's", "Recall"], rows)


if __name__ == "__main__":
    main()
