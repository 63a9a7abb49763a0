"""`python -m ddpm_hf`, and `accelerate launch -m ddpm_hf` for several processes."""

from .cli import main

raise SystemExit(main())
