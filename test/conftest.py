"""Keeps every test's ROS traffic on this machine, in a domain of its own."""

import os

from flower_vla_ros.environment import isolated_environment

os.environ.update(isolated_environment())
