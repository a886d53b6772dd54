"""Two simulated robots, their tasks and experts. Only `node` imports ROS; `scenes` imports no simulator."""
