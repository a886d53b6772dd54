"""The node as `flower-vla run` starts it, with a policy that drives forward and hangs on the instruction "hang"."""

import sys
import threading

from support.robots import ScriptedPolicy, spec_for

from flower_vla_ros.bringup import run_node
from flower_vla_ros.control.parameters import read_settings
from flower_vla_ros.robots.profile import load_profile


def drive(observation):
    if observation.instruction == "hang" and next(answers, None) is None:
        threading.Event().wait()
    return [*observation.state, 0.05, 0.2]


def load(parameters):
    return ScriptedPolicy(spec_for(load_profile(parameters.robot), "bimanual_nav", chunk_length=100), drive)


if __name__ == "__main__":
    answers = iter([1])
    run_node(read_settings(sys.argv[1:]), load)
