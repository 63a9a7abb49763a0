"""Names that both the library and `--help` need; the latter must not wait for torch."""

from typing import NamedTuple


class SamplerKind(NamedTuple):
    builder: str  # in `ddpm_hf.samplers`: a function from a `Request` to a `Sampler`
    usual_steps: int | None  # where it gives finished pictures; None for the whole chain


SAMPLERS = {
    "fast": SamplerKind("fast:build_fast", 20),
    "ddim": SamplerKind("chains:build_ddim", 50),
    "ddpm": SamplerKind("chains:build_ddpm", None),
}
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
CHANNEL_COUNTS = (1, 3, 4)
LUMA = (0.299, 0.587, 0.114)  # as Pillow makes grey
GRID_PICTURES = 100
