"""Scripted experts, and the recording of their demonstrations as rosbags."""
