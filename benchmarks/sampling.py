"""Sampling beside stock diffusers and, if it is installed, OpenVINO: python benchmarks/sampling.py"""

import argparse
import functools

import diffusers
import peers
import torch
from measuring import ALONE, DEVICE, print_header, run_python, seconds, side_by_side, table

from ddpm_hf import DataConfig, DDPMPipeline, DDPMScheduler, create_unet, load_pipeline
from ddpm_hf.data.cache import prepare
from ddpm_hf.data.sources import open_source
from ddpm_hf.evaluation.features import dinov2
from ddpm_hf.evaluation.quality import real_features
from ddpm_hf.evaluation.statistics import frechet_distance
from ddpm_hf.runs import plots
from ddpm_hf.runtime.devices import compute_dtype
from ddpm_hf.samplers import Denoiser, final, foreign, run
from ddpm_hf.samplers.tuning import Reference, grey_level_error

MODEL = "google/ddpm-cifar10-32"
COUNTS = (5, 10, 12, 15, 20)
FRESH_SEED = 2020  # tuning uses 0


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)


def seeded():
    return torch.Generator().manual_seed(FRESH_SEED)


def same_chain(name, pipe, batch, steps, rivals):
    jobs = {label: functools.partial(peer, batch, seeded(), steps, "pt") for label, peer in rivals.items() if peer}
    times = side_by_side({"ours": lambda: pipe(batch, seeded(), steps, "pt", sampler="ddpm"), **jobs})
    each = {label: 1000 * time / batch / steps for label, time in times.items()}
    cells = [
        f"{each[label]:.3g} ({each[label] / each['ours']:.2f}x)" if label in each else "-"
        for label in ("stock", "stock bf16", "OpenVINO")
    ]
    return [name, batch, f"{each['ours']:.3g}", *cells]


def rivals_of(pipe, batch, openvino=True):
    return {
        "stock": peers.stock(pipe),
        "stock bf16": peers.stock_bf16(pipe),
        "OpenVINO": openvino and peers.on_openvino(pipe, batch),
    }


def stock_solve(pipe, name, count, noise):
    """Stock's scheduler over our evaluations, which are the same function and take less time."""
    return final(run(pipe.denoiser(len(noise)), foreign(peers.STOCK_SAMPLERS[name](), count, None), noise))


def our_solve(pipe, count, noise):
    return pipe(latents=noise, num_inference_steps=count, output_type="pt").images * 2 - 1


def few_steps(pipe, tuned, rivals, count, plot):
    noise = torch.randn(count, *pipe.picture_shape, generator=seeded()).to(DEVICE)
    truth = Reference(Denoiser(pipe.denoiser(count, "fp32").network), pipe.diffusion, noise, 100).at(-1)
    solvers = {name: functools.partial(stock_solve, pipe, name) for name in peers.STOCK_SAMPLERS}
    solvers |= {"fast": functools.partial(our_solve, pipe), "fast, tuned": functools.partial(our_solve, tuned)}
    errors = {
        name: [grey_level_error(solve(steps, noise), truth) for steps in COUNTS] for name, solve in solvers.items()
    }
    table(
        f"Error in grey levels by evaluations, {count} pictures",
        ["Sampler", *map(str, COUNTS)],
        [[name, *(f"{e:.2f}" for e in row)] for name, row in errors.items()],
    )

    best = min(peers.STOCK_SAMPLERS, key=lambda name: errors[name][-1])
    enough = next(
        (steps for steps, error in zip(COUNTS, errors["fast, tuned"]) if error <= errors[best][-1]), COUNTS[-1]
    )
    jobs = {
        label: functools.partial(peers.sample_with, rivals[label], best, 16, COUNTS[-1])
        for label in ("stock bf16", "OpenVINO")
        if rivals[label]
    }
    times = side_by_side({"ours": lambda: tuned(16, None, enough, "pt"), **jobs}, rounds=2)
    rows = [[label, time, f"{time / times['ours']:.2f}x"] for label, time in times.items()]
    table(
        f"16 pictures at the error of {best} with {COUNTS[-1]} steps; ours takes {enough}",
        ["", "Seconds", "Ratio"],
        rows,
    )

    if plot:
        figure, (axes,) = plots.new_figure()
        curves = {f"{best}, {label}": (times[label] / COUNTS[-1], errors[best]) for label in jobs}
        curves |= {name: (times["ours"] / enough, errors[name]) for name in ("fast", "fast, tuned")}
        for label, (per_step, row) in curves.items():
            axes.semilogy([per_step * steps for steps in COUNTS], row, "o-", label=label)
        axes.set(xlabel="Seconds for 16 pictures", ylabel="Error (grey levels)")
        axes.legend(fontsize=8)
        plots.render(figure).save(plot)
    return best, enough


def distances(pipe, tuned, best, enough, data, count):
    config, noise = (
        DataConfig(dataset_name=data),
        torch.randn(count, *pipe.picture_shape, generator=seeded()).to(DEVICE),
    )
    network = dinov2("facebook/dinov2-small", DEVICE, compute_dtype("auto", DEVICE))
    real = real_features(network, prepare(open_source(config).head(1000), config, (32, 32), 3), None, ALONE)
    samples = {
        f"{best}, {COUNTS[-1]} steps": stock_solve(pipe, best, COUNTS[-1], noise),
        f"fast, tuned, {enough} steps": our_solve(tuned, enough, noise),
    }
    table(
        f"dinov2-small distance, {count} samples",
        ["Sampler", "Distance"],
        [[name, frechet_distance(network(x), real)] for name, x in samples.items()],
    )


def whole_chain(pipe, count):
    def sample(sampler, count, **options):
        generators = [torch.Generator().manual_seed(FRESH_SEED + number) for number in range(count)]
        return sampler(count, generators, 1000, "pt", **options).images * 2 - 1

    exact = sample(pipe, count, precision="fp32")
    others = {"stock": sample(peers.stock(pipe), 1), "our default precision": sample(pipe, count)}
    rows = [
        [name, ", ".join(f"{grey_level_error(*pair):.2g}" for pair in zip(pictures, exact))]
        for name, pictures in others.items()
    ]
    table("Samples of 1,000 steps: grey levels from our fp32", ["", "RMSE of each"], rows)


def whole_programs():
    rows = []
    for batch, steps in ((1, 5), (64, 2)):
        for package in ("diffusers", "ddpm_hf"):
            program = f"from {package} import DDPMPipeline as P; "
            program += f"P.from_pretrained({MODEL!r}).to({str(DEVICE)!r})({batch}, None, {steps})"
            peak = []
            rows.append(
                [
                    package,
                    batch,
                    steps,
                    seconds(lambda p=program, m=peak: m.append(run_python("-c", p))),
                    round(peak[0]),
                ]
            )
    table("A whole program, start-up included", ["", "Batch", "Steps", "Seconds", "Peak host MB"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuned", help=f"the output of `ddpm-hf tune {MODEL}`; otherwise it is tuned first")
    parser.add_argument("--data", help="CIFAR-10, for the DINOv2 distance")
    parser.add_argument("--pictures", type=int, default=16, help="for the errors")
    parser.add_argument("--samples", type=int, default=128, help="for the DINOv2 distance")
    parser.add_argument("--whole_chain", type=int, default=0, help="samples to compare over all 1,000 steps")
    parser.add_argument("--plot", help="a PNG of error against time")
    args = parser.parse_args()
    diffusers.logging.set_verbosity_error()
    print_header()

    pipe, tuned = quiet(load_pipeline(MODEL)), quiet(load_pipeline(args.tuned or MODEL))
    if not args.tuned:
        print(f"Tuning took {seconds(tuned.tune):.0f} s")
    rivals = rivals_of(pipe, 16)
    rows = [same_chain("cifar10", pipe, 1, 20, rivals_of(pipe, 1)), same_chain("cifar10", pipe, 16, 4, rivals)]
    for preset, batch, steps in (("tiny", 1, 20), ("tiny", 64, 4), ("lsun256", 1, 1)):
        other = quiet(DDPMPipeline(create_unet(preset).eval(), DDPMScheduler(timestep_spacing="trailing")))
        rows.append(same_chain(preset, other, batch, steps, rivals_of(other, batch, openvino=False)))
    table(
        "The same chain: ms for each picture and step",
        ["Network", "Batch", "Ours", "Stock", "Stock bf16", "OpenVINO bf16"],
        rows,
    )
    best, enough = few_steps(pipe, tuned, rivals, args.pictures, args.plot)
    if args.data:
        distances(pipe, tuned, best, enough, args.data, args.samples)
    if args.whole_chain:
        whole_chain(pipe, args.whole_chain)
    whole_programs()


if __name__ == "__main__":
    main()
