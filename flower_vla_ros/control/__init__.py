"""The control core: it decides when to predict, what to command and when to stop.

It imports neither torch nor ROS, and the time is always an argument. Start reading at `Supervisor.step`.
"""
