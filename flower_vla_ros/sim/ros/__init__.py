"""The ROS node that makes the MuJoCo simulator look like a real robot."""
