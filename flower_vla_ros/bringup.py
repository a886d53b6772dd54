"""Puts the node, its policy and perhaps a simulator together, and runs them until they are interrupted."""

import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, partial
from typing import IO, Any

from rclpy.context import Context

from flower_vla_ros.common.processes import child
from flower_vla_ros.control.parameters import NODE_NAME, Parameters, resolve
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Policy
from flower_vla_ros.robots.profile import Profile, load_profile
from flower_vla_ros.ros.fastdds import LostPortError, other_ports
from flower_vla_ros.ros.lockstep.node import LockstepNode
from flower_vla_ros.ros.node import PolicyNode
from flower_vla_ros.ros.parameters import collect_parameters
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
        given = collect_parameters(given)
        parameters = resolve(given)
        loaded = cache(partial(load, parameters))
        if not given.get("robot") and (policy := loaded()):
            # The simulated robot is the one that has this policy's action space.
            parameters = resolve(given | {"action_space": policy.spec.action_space})
        profile = load_profile(parameters.robot)
        simulator = simulator_arguments(parameters, profile, show or ["--episodes", "0"])
        running = (LockstepNode if parameters.lockstep else PolicyNode)(parameters, profile, loaded)
        simulator += ["-r", f"__ns:={running.node.get_namespace()}"] if simulator else []

        def in_new_context() -> PolicyNode:
            contexts.enter_context(ros_context(ros_arguments, context := Context()))
            return PolicyNode(parameters, profile, loaded, context)

        status = 1
        try:
            with interruption() as done, child(simulator, done, report) if simulator else nullcontext():
                if show:
                    running.node.create_timer(0.2, partial(_end_on_fault, running, done), clock=STEADY)
                try:
                    # A scored run can't go on once it has missed messages.
                    while not _spin(running, done, reconnect=not (show or parameters.lockstep)):
                        running = _reconnected(running, in_new_context, done, parameters.inference_timeout_s)
                        # The old node was frozen with its frames.
                        gc.unfreeze()
                        gc.collect()
                    fault = running.controller.faulted and running.controller.stop_reason
                finally:
                    running.close()
            status = int(bool(fault))
        finally:
            if running.is_working:
                # Python would abort if it shut down under a prediction that is still running.
                atexit.register(os._exit, status)
    if show and fault:
        raise FlowerError(fault)


def _end_on_fault(running: PolicyNode, done: threading.Event) -> None:
    if running.controller.faulted:
        done.set()


def _spin(running: PolicyNode, done: threading.Event, *, reconnect: bool) -> bool:
    """False if it has lost a port, and is to be replaced."""
    if done.is_set():
        return True
    # Either a full collection of the model's objects or a long turn of the worker would make a command late.
    gc.freeze()
    sys.setswitchinterval(0.0005)
    with suppress(LostPortError) if reconnect else nullcontext():
        spin(running.node, done)
    return done.is_set()


def _reconnected(
    lost: PolicyNode, create: Callable[[], PolicyNode], done: threading.Event, timeout_s: float
) -> PolicyNode:
    """Closes `lost` and returns its successor, or `lost` itself if the run is `done` meanwhile."""
    cause, deadline_s = "Fast DDS lost this node's shared-memory port", time.monotonic() + timeout_s
    lost.hold(f"{cause}.")
    with other_ports(lost.node):
        lost.close()
        # Both nodes use the one policy, so their predictions must not overlap.
        while lost.is_working and not done.wait(0.05):
            if time.monotonic() > deadline_s:
                raise FlowerError(f"{cause}, and a prediction has hung. Start the node again.")
        if done.is_set():
            return lost
        successor = create()
    successor.succeed(lost, f"{cause}, so the node has reconnected.")
    return successor


def simulator_arguments(parameters: Parameters, profile: Profile, options: Sequence[str]) -> list[str]:
    """The subcommand that simulates this robot, ending in its ROS arguments. Empty if none is asked for."""
    if not parameters.sim:
        return []
    from flower_vla_ros.sim.tasks import TASKS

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
