"""The trainer as a script: `accelerate launch examples/train.py --train_data_dir FOLDER`.

It takes the flags of `ddpm-hf train`, which include all those of diffusers' `train_unconditional.py`.
"""

import sys

from ddpm_hf.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
