"""The policy node driven step by step by a simulator, so that a run is reproducible."""
