"""The names of the files in an output folder."""

BOOKKEEPING = ".ddpm-hf"  # the lists of our files, the locks, and unfinished writes

INDEX = "model_index.json"
UNET_CONFIG = "unet/config.json"
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
MODEL_FILES = (INDEX, UNET_CONFIG, WEIGHTS, SCHEDULER_CONFIG)
AUTOENCODER_FILES = ("vqvae/config.json", "vqvae/diffusion_pytorch_model.safetensors")
# These two folders are no part of the index, so stock diffusers neither loads nor downloads them.
GUIDE = "guide"
CLUSTERS = "clusters"
GUIDE_FILES = (f"{GUIDE}/config.json", f"{GUIDE}/diffusion_pytorch_model.safetensors")
CLUSTER_FILES = (f"{CLUSTERS}/config.json", f"{CLUSTERS}/diffusion_pytorch_model.safetensors")
OPTIONAL_MODEL_FILES = (*AUTOENCODER_FILES, *GUIDE_FILES, *CLUSTER_FILES)

README = "README.md"
CARD_BESIDE_README = "model_card.md"
SAMPLES = "samples.png"
LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "LICENCE", "LICENCE.md", "LICENCE.txt", "NOTICE")

RUN_MARKER = "ddpm_hf_run.json"  # in every folder that the trainer writes to
LOG = "log.jsonl"
PREVIEWS = "previews"
NEXT_RUN = "next-run"  # a run's log and previews, until it has a checkpoint and replaces what was there

STATE_JSON = "training_state.json"
STATE_TENSORS = "training_state.safetensors"
SPARE_PREFIX = "spare-"
SET_ASIDE_PREFIX = "set-aside-"

GRID = "grid.png"
METADATA = "metadata.jsonl"
NEAREST = "nearest.png"


def model_files(is_latent: bool, has_guide: bool, has_clusters: bool) -> tuple[str, ...]:
    return MODEL_FILES + AUTOENCODER_FILES * is_latent + GUIDE_FILES * has_guide + CLUSTER_FILES * has_clusters
