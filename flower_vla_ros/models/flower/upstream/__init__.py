"""Reads the checkpoints that FLOWER's authors published, and converts them to our format."""
