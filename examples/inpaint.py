"""Four new right halves for one picture: python examples/inpaint.py PICTURE"""

import sys

from PIL import Image

from ddpm_hf import load_pipeline
from ddpm_hf.images import grid

pipe = load_pipeline("google/ddpm-cifar10-32")
mask = Image.new("L", (32, 32))
mask.paste(255, (16, 0, 32, 32))
grid(pipe(4, num_inference_steps=20, image=sys.argv[1], mask_image=mask).images, 4).save("inpainted.png")
