"""The trainer as a script to copy and edit: `accelerate launch examples/train.py --train_data_dir FOLDER`.

It takes the flags of `ddpm-hf train`, which include all those of diffusers' `train_unconditional.py`. Each None in
`train` leaves that part to the flags. The comment above it says what you can put in its place.
"""

import sys

import datasets
import torch
from PIL import ImageOps

import ddpm_hf
from ddpm_hf.cli import main
from ddpm_hf.training.train import fit, load_data, load_model, load_start, open_run


def train(config):
    """Train as `config` says. It has a field for each flag."""
    # Make the Accelerator, and find the checkpoint to resume from.
    # Yours: accelerate.Accelerator(mixed_precision="bf16", log_with="wandb")
    with open_run(config, accelerator=None) as run:
        # Load any model to start from. It decides the size of the pictures.
        # Yours: any diffusers.UNet2DModel, or ddpm_hf.create_unet("small", 32, layers_per_block=3)
        start = load_start(run, unet=None)

        # Load the dataset, decode it once, and hold a few pictures out.
        # Yours, in place of the data flags: my_dataset("photos"), a torch Dataset, a list of images or an array
        data = load_data(run, start, dataset=None)

        # Make the network and the scheduler, as pipeline.unet and pipeline.scheduler.
        # Yours: pipeline.scheduler = ddpm_hf.DDPMScheduler(beta_end=0.012, prediction_type="v_prediction")
        pipeline = load_model(run, start, data)

        # Train, with checkpoints and previews, and save the model with its card.
        # Yours: loss=my_loss, callbacks=[MyCallback()]
        result = fit(run, start, data, pipeline, loss=None, callbacks=None)

    # With --push_to_hub the model is on the Hub by now.
    # To push only some runs: ddpm_hf.push(result.output_dir, "you/my-model")
    return result


def my_dataset(folder):
    """Return the pictures of a folder, with a transform. It runs once for each picture, so it should not be random."""
    dataset = datasets.load_dataset("imagefolder", data_files={"train": f"{folder}/**"}, split="train")
    return dataset.map(lambda row: {"image": ImageOps.autocontrast(row["image"].convert("RGB"))})


def my_loss(network, images, conditioning):
    """Return the absolute error in v, which the default recipe predicts. `images` is (B, C, H, W) in [-1, 1]."""
    scheduler = network.scheduler
    t = torch.randint(len(scheduler), (len(images),))
    noise = torch.randn_like(images)
    output = network(scheduler.add_noise(images, noise, t), t, conditioning)
    return (output - scheduler.get_velocity(images, noise, t)).abs()


class MyCallback(ddpm_hf.TrainCallback):
    """Ends the run once the loss is low enough."""

    def on_log(self, state):
        state.should_stop = state.logs.get("loss", 1) < 0.01


if __name__ == "__main__":
    # Parse the flags, call `train`, and print its result or its error.
    sys.exit(main(["train", *sys.argv[1:]], train))
