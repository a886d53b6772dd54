"""The policy server: it batches the requests of several robots onto one model."""
