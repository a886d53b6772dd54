"""Small utilities that several packages share. They import neither torch nor ROS."""
