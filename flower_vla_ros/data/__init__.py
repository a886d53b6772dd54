"""Reads rosbags and LeRobot data sets, and turns their episodes into training samples."""
