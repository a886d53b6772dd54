"""Checks of what the limits assume: that the sensors tell the truth, and that the robot follows its commands."""
