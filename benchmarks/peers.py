"""The alternatives for sampling: stock diffusers as it comes, in bf16, and on OpenVINO."""

import copy
import warnings
from importlib.util import find_spec

import diffusers
import torch
from diffusers.models.unets.unet_2d import UNet2DOutput

STOCK_SAMPLERS = {
    "UniPC, Karras": lambda: diffusers.UniPCMultistepScheduler(use_karras_sigmas=True),
    "DPM-Solver++": lambda: diffusers.DPMSolverMultistepScheduler(),
}


def stock(pipe, unet=None):
    peer = diffusers.DDPMPipeline(unet or pipe.unet, diffusers.DDPMScheduler.from_config(pipe.scheduler.config))
    peer.set_progress_bar_config(disable=True)
    return peer


def stock_bf16(pipe, memory_format=torch.channels_last):
    return stock(pipe, copy.deepcopy(pipe.unet).to(torch.bfloat16, memory_format=memory_format))


def on_openvino(pipe, batch):
    """Stock's pipeline with the network compiled for this batch size; None without OpenVINO or on a GPU."""
    if find_spec("openvino") is None or pipe.device.type != "cpu":
        return None
    import openvino

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unet = pipe.unet

        def forward(self, x, t):
            return self.unet(x, t).sample

    x = torch.zeros(batch, *pipe.sample_shape)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(Plain().eval(), (x, torch.tensor([1])), check_trace=False)
        model = openvino.convert_model(traced, example_input=(x, torch.tensor([1])), input=[list(x.shape), [1]])
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    unet = copy.deepcopy(pipe.unet)
    unet.forward = lambda x, t: UNet2DOutput(torch.from_numpy(compiled([x.numpy(), t.reshape(1).numpy()])[0]))
    return stock(pipe, unet)


@torch.no_grad()
def sample_with(peer, name, batch, steps):
    """Stock's DDPMPipeline cannot call UniPC, so this is the loop that its users write."""
    scheduler, unet = STOCK_SAMPLERS[name](), peer.unet
    scheduler.set_timesteps(steps)
    x = torch.randn(batch, unet.config.in_channels, *[unet.config.sample_size] * 2, device=unet.device)
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x.to(unet.dtype), t).sample.float(), t, x).prev_sample
    return x
