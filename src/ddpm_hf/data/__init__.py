"""From a folder or a dataset to batches: `sources` finds the pictures, `cache` decodes them once."""
