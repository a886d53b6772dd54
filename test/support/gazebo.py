"""A test's view of Gazebo, through the bridge."""

import subprocess
from contextlib import contextmanager

import numpy as np
import psutil
from geometry_msgs.msg import PoseStamped
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from support.processes import module

from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.sim.mujoco.model import BASE_JOINTS
from flower_vla_ros.sim.mujoco.world import State
from flower_vla_ros.sim.tasks import CUBE_COLOURS, TASKS

TASK = TASKS["bimanual-pick"]


class View:
    def __init__(self, graph):
        self._graph = graph
        self.joints = graph.listen(JointState, "joint_states", 1)
        self.instructions = graph.listen(String, "flower_vla/instruction", LATCHED)
        self._cubes = {colour: graph.listen(PoseStamped, f"sim/{colour}_cube", 1) for colour in CUBE_COLOURS}

    def cube(self, colour):
        place = self._cubes[colour][-1].pose.position
        return np.array([place.x, place.y, place.z])

    def state(self, at_ns=None):
        """The newest, or the robot's at a recent moment."""
        message = min(self.joints[-100:], key=lambda m: abs(stamp_ns(m) - at_ns)) if at_ns else self.joints[-1]
        positions = dict(zip(message.name, message.position, strict=True))
        joints, base = (np.array([positions[name] for name in names]) for names in (TASK.robot.joints, BASE_JOINTS))
        (colour,) = CUBE_COLOURS.keys() & self.instructions[-1].data.split()
        return State(joints, base, self.cube(colour))

    def wait_for_episodes(self, count):
        """Until that many have begun."""
        self._graph.wait_for(lambda: len(self.instructions) >= count and self.joints and all(self._cubes.values()))

    def let_pass(self, seconds):
        """Of simulation time."""
        end_ns = stamp_ns(self.joints[-1]) + seconds * 1e9
        self._graph.wait_for(lambda: stamp_ns(self.joints[-1]) >= end_ns)


def descendant(process, words):
    """The one whose command line has these words."""
    (found,) = (p for p in psutil.Process(process.pid).children(recursive=True) if words in " ".join(p.cmdline()))
    return found


@contextmanager
def gazebo_sim(graph, *options):
    """`flower-vla sim --gazebo`, once its first episode is ready."""
    view = View(graph)
    cameras = ["--width", 160, "--height", 120, "--camera-rate-hz", 10]
    arguments = ["sim", "--gazebo", *cameras, *options, "--ros-args", "-r", f"__ns:={graph.namespace}"]
    with module("flower_vla_ros", *arguments, stdout=subprocess.PIPE) as process:
        view.wait_for_episodes(1)
        yield view, process
