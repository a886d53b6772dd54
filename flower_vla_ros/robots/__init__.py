"""Robot profiles, and the conversion between a robot's values and a policy's. No torch and no ROS."""
