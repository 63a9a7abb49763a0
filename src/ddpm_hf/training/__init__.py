"""The trainer: its settings, its step, and what it keeps on disk."""
