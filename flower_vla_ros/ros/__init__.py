"""The ROS shell of the policy node. It connects topics, services and timers to `control`, and decides nothing."""
