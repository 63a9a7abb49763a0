"""Output folders: their file names, and the proof that a file is ours to replace or delete."""
