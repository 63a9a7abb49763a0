"""The diffusers face of sampling. `DDPMPipeline` is in `pipeline`; this file stays light for `--help`."""
