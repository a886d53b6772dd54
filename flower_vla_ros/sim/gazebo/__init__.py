"""The bimanual task in Gazebo, Harmonic or later. It needs only the `gz` command and `ros_gz_bridge`."""
