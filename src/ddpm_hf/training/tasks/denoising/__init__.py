"""Learning to denoise pictures: the paper's task."""
