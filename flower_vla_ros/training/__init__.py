"""From recordings to samples, and from samples to a checkpoint."""
