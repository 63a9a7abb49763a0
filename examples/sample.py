"""Sixteen pictures from the paper's CIFAR-10 network in ten steps: python examples/sample.py"""

import torch

from ddpm_hf import load_pipeline
from ddpm_hf.images import grid

pipe = load_pipeline("google/ddpm-cifar10-32")
grid(pipe(16, torch.Generator().manual_seed(0), num_inference_steps=10).images).save("samples.png")
