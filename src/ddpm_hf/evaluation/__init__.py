"""Scores of a model, or of a folder of samples, against data."""
