"""Names that both the library and `--help` need; the latter must not wait for torch."""

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
SAMPLERS = ("fast", "ddim", "ddpm")
# Where each gives finished pictures; `ddpm` takes the whole chain.
USUAL_STEPS = {"fast": 20, "ddim": 50}
STEPS_HELP = f"default: {USUAL_STEPS['fast']} for fast, {USUAL_STEPS['ddim']} for ddim, all for ddpm"
PICKLE_HELP = "read the tensors, and nothing else, of a model that has only pickled .bin weights"
CHANNEL_COUNTS = (1, 3, 4)
GRID_PICTURES = 100
