"""Fine-tuning: from training samples to a checkpoint."""
