"""Every config, and how a flag is resolved. Nothing here imports torch, so that `--help` is instant."""
