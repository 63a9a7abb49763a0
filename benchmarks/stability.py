"""Whether a long run's weights or attention logits keep growing: python benchmarks/stability.py RUN DATA

It reads the checkpoints of a run that was given --checkpointing_steps, and probes their averaged weights.
"""

import argparse
from pathlib import Path

import torch
from diffusers.models.attention_processor import Attention
from judging import read
from measuring import table
from safetensors.torch import load_file

from ddpm_hf import load_pipeline
from ddpm_hf.models import autoencoder

PROBES = 64


def weights_size(checkpoint):
    """The root mean square of the raw weights."""
    state = load_file(checkpoint / "training_state.safetensors")
    values = torch.cat([value.flatten() for name, value in state.items() if name.startswith("weights/")])
    return float(values.square().mean().sqrt())


@torch.no_grad()
def largest_logit(pipe, x0):
    """Over all attention layers, with the probes noised to evenly spread timesteps."""
    logits = []

    def record(layer, inputs):
        pixels = layer.group_norm(inputs[0]).flatten(2).mT
        queries, keys = (layer.head_to_batch_dim(project(pixels)) for project in (layer.to_q, layer.to_k))
        logits.append(float((queries @ keys.mT).abs().max()) * layer.scale)

    for module in pipe.unet.modules():
        if isinstance(module, Attention):
            module.register_forward_pre_hook(record)
    t = torch.linspace(0, pipe.num_train_timesteps - 1, len(x0)).long()
    noise = torch.randn(x0.shape, generator=torch.Generator().manual_seed(0))
    pipe.unet(pipe.diffusion.q_sample(x0, t, noise), t)
    return max(logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", help="pictures to probe with")
    args = parser.parse_args()
    model = load_pipeline(args.run, device="cpu")
    x0 = read(args.data, model.picture_shape, PROBES)
    if model.is_latent:
        x0 = autoencoder.encode(model.vqvae, x0) * model.vqvae.config.scaling_factor
    checkpoints = {int(path.name.removeprefix("checkpoint-")): path for path in args.run.glob("checkpoint-*")}
    rows = [
        [step, weights_size(path), largest_logit(load_pipeline(path, device="cpu"), x0)]
        for step, path in sorted(checkpoints.items())
    ]
    table(args.run.name, ["Step", "Root mean square of the raw weights", "Largest attention logit"], rows)


if __name__ == "__main__":
    main()
