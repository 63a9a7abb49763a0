"""Publishing: the model folder, its card, and the upload."""
