"""Evaluation on the LIBERO benchmark."""
