"""When to infer, what to command and when to stop. No torch and no ROS; time is an argument."""
