"""Limits on speed, acceleration and workspace, applied to every command before it is published."""
