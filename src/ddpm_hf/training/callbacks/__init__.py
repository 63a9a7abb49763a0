"""All that the first process does beside training."""
