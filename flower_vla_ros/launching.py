"""Puts the node, its policy and perhaps a simulator together, and runs them until they are interrupted."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, partial
from typing import IO, Any

from rclpy.context import Context

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.parameters import NODE_NAME, Parameters, resolve
from flower_vla_ros.policy import Policy
from flower_vla_ros.processes import child
from flower_vla_ros.robots.profile import Profile, load_profile
from flower_vla_ros.ros.lockstep import LockstepNode
from flower_vla_ros.ros.node import PolicyNode, command_line_parameters
from flower_vla_ros.ros.ports import LostPortError, other_ports
from flower_vla_ros.ros.runtime import STEADY, interruption, ros_context, spin


def run_node(
    given: Mapping[str, Any],
    load: Callable[[Parameters], Policy | None],
    ros_arguments: Sequence[str] = (),
    show: Sequence[str] = (),
    report: IO[bytes] | None = None,
) -> None:
    """With `show`, the simulator's options for a run that ends, a fault ends it too. Its output goes to `report`."""
    with ros_context(ros_arguments), ExitStack() as contexts:
        given = {**command_line_parameters(), **given}
        parameters = resolve(given)
        loaded = cache(partial(load, parameters))
        if not given.get("robot") and (policy := loaded()):
            # The simulated robot is the one that has this policy's action space.
            parameters = resolve(given | {"action_space": policy.spec.action_space})
        profile = load_profile(parameters.robot)
        simulator = simulator_arguments(parameters, profile, show or ["--episodes", "0"])
        new_node = partial(LockstepNode if parameters.lockstep else PolicyNode, parameters, profile, loaded)
        running = new_node()
        simulator += ["-r", f"__ns:={running.node.get_namespace()}"] if simulator else []
        with interruption() as done, child(simulator, done, report) if simulator else nullcontext():
            if show:
                running.node.create_timer(0.2, lambda: done.set() if running.controller.faulted else None, clock=STEADY)
            failed = True
            try:
                while not _spin(running, done, reconnect=not show):
                    with other_ports(running.node):
                        running.close(parameters.inference_timeout_s)
                        contexts.enter_context(ros_context(ros_arguments, context := Context()))
                        running = _successor(running, partial(new_node, context))
                failed, reason = running.controller.faulted, running.controller.stop_reason
            finally:
                running.close()
                if running.worker and running.worker.alive:
                    # Python would abort if it shut down under a prediction that is still running.
                    atexit.register(os._exit, int(failed))
    if show and failed:
        raise FlowerError(reason)


def _spin(running: PolicyNode, done: threading.Event, *, reconnect: bool) -> bool:
    """False if it has lost a port, and is to be replaced."""
    # Either a full collection of the model's objects or a long turn of the worker would make a command late.
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(0.0005)
    try:
        with suppress(LostPortError) if reconnect else nullcontext():
            spin(running.node, done)
    finally:
        gc.unfreeze()
    return done.is_set()


def _successor(closed: PolicyNode, new_node: Callable[[], PolicyNode]) -> PolicyNode:
    lost = "Fast DDS lost this node's shared-memory port"
    if closed.worker and closed.worker.alive:
        raise FlowerError(f"{lost}, and a prediction has hung. Start the node again.")
    successor = new_node()
    successor.controller.set_instruction(closed.controller.instruction)
    successor.controller.stop(f"{lost}, so the node has reconnected.")
    return successor


def simulator_arguments(parameters: Parameters, profile: Profile, options: Sequence[str]) -> list[str]:
    """The subcommand that simulates this robot, ending in its ROS arguments. Empty if none is asked for."""
    if not parameters.sim:
        return []
    from flower_vla_ros.sim.scenes import TASKS

    gazebo = parameters.sim == "gazebo"
    tasks = {task.robot.profile: name for name, task in TASKS.items() if task.robot.mobile or not gazebo}
    if profile.name not in tasks:
        raise FlowerError(
            f"sim is {parameters.sim}, which has the robots {list(tasks)}, not {profile.name}. Drop sim:=."
        )
    arguments = ["sim", "--task", tasks[profile.name], "--seed", str(max(parameters.seed, 0)), *options]
    if gazebo:
        from flower_vla_ros.sim.gazebo.programs import find_programs

        find_programs()
        arguments += ["--gazebo"]
    arguments += ["--clock"] * parameters.use_sim_time + ["--lockstep"] * parameters.lockstep + ["--ros-args"]
    # The user's instruction stands, whatever the simulator would ask for.
    return arguments + ["-r", f"{NODE_NAME}/instruction:=sim/instruction"] * bool(parameters.instruction)
