"""Starts the policy node, and a simulator beside it if one is asked for, and runs them until they are interrupted."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from importlib import import_module
from typing import IO, Any

from rclpy.context import Context

from flower_vla_ros.common.processes import child
from flower_vla_ros.control.causes import Code
from flower_vla_ros.control.core import Core
from flower_vla_ros.control.parameters import NODE_NAME, Parameters, resolve
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.loading import is_remote
from flower_vla_ros.policy import Policy
from flower_vla_ros.robots.profile import Profile, load_profile
from flower_vla_ros.ros import fastdds
from flower_vla_ros.ros.lockstep.node import LockstepNode
from flower_vla_ros.ros.node import PolicyNode
from flower_vla_ros.ros.parameters import collect_parameters
from flower_vla_ros.ros.runtime import interruption, ros_context, spin

_SWITCH_INTERVAL_S = 0.0005


def run_node(
    given: Mapping[str, Any],
    load: Callable[[Parameters], Policy | None],
    ros_arguments: Sequence[str] = (),
    show: Sequence[str] = (),
    report: IO[bytes] | None = None,
) -> None:
    """Runs the node with the `given` parameters, and the policy that `load` returns for them.

    `show` holds the simulator's options for a run of a fixed length, which a fault also ends. The simulator's standard
    output goes to `report`.
    """
    with ros_context(ros_arguments):
        parameters, load_policy = _choose_robot(collect_parameters(given), load)
        profile = load_profile(parameters.robot)
        simulator = simulator_arguments(parameters, profile, show or ["--episodes", "0"])
        core, exit_status = Core(parameters, profile), 1
        supervisor = core.supervisor
        try:
            # A scored run can't go on once it has missed messages.
            shell = _Shell(core, ros_arguments, reconnect=not (show or parameters.lockstep))
            with interruption() as done, closing(shell):
                _import_torch_for(parameters.checkpoint)
                core.load(parameters.checkpoint or "the profile", load_policy)
                shell.spin(lambda: done.is_set() or not supervisor.is_loading)
                if supervisor.load_error:
                    raise supervisor.load_error
                # A full garbage collection over the model's objects, or a long turn of the worker, delays a command.
                gc.freeze()
                sys.setswitchinterval(_SWITCH_INTERVAL_S)
                simulating = child([*simulator, "-r", f"__ns:={shell.namespace}"], done, report)
                with simulating if simulator and not done.is_set() else nullcontext(), closing(shell):
                    # The shell is closed first, so that the simulator still receives the hold.
                    shell.spin(lambda: done.is_set() or bool(show and supervisor.fault))
                    fault = supervisor.fault
                    if show and fault and fault.code is Code.OUTPUT_NOT_READY:
                        # The simulator leaves the graph after its last episode. Its exit status tells how that went.
                        shell.close()
                        done.wait()
                        fault = None
            exit_status = int(bool(fault))
        finally:
            core.close()
            if core.worker.is_alive:
                # Python would abort if it shut down while the worker is still inside the model.
                atexit.register(os._exit, exit_status)
    if show and fault:
        raise FlowerError(fault.message)


def _choose_robot(
    given: Mapping[str, Any], load: Callable[[Parameters], Policy | None]
) -> tuple[Parameters, Callable[[], Policy | None]]:
    """The parameters, and a function that returns the policy.

    Without a robot, the policy's action space selects the simulated one. If only the checkpoint can tell its action
    space, it has to be loaded before the node exists.
    """
    parameters = resolve(given)
    if given.get("robot") or parameters.action_space or parameters.checkpoint == "demo":
        return parameters, partial(load, parameters)
    policy = load(parameters)
    return resolve({**given, "action_space": policy and policy.spec.action_space}), lambda: policy


def _import_torch_for(checkpoint: str) -> None:
    """Imports torch on this thread if the checkpoint needs it. Service calls are queued meanwhile.

    SciPy looks up `torch.Tensor` whenever torch is in `sys.modules`. If the worker were halfway through importing it,
    a callback that builds a rotation would end the node.
    """
    if checkpoint and not is_remote(checkpoint):
        with suppress(ModuleNotFoundError):  # Loading reports this, with the fix.
            import_module("torch")


class _Shell:
    """The core's ROS node, which is replaced by a new one if it loses its connection."""

    def __init__(self, core: Core, ros_arguments: Sequence[str], *, reconnect: bool) -> None:
        self._core, self._ros_arguments, self._reconnect = core, ros_arguments, reconnect
        self._contexts = ExitStack()
        self._running = LockstepNode(core) if core.parameters.lockstep else PolicyNode(core)
        self.namespace: str = self._running.node.get_namespace()

    def spin(self, until: Callable[[], bool]) -> None:
        while not until():
            try:
                spin(self._running.node, until)
            except fastdds.LostPortError:
                if not self._reconnect:
                    raise
                self._replace_node()
                # The old node was frozen together with its camera frames.
                gc.unfreeze()
                gc.collect()
                gc.freeze()

    def close(self) -> None:
        self._running.close()
        self._contexts.close()

    def _replace_node(self) -> None:
        lost = self._running
        lost.hold(fastdds.PORT_LOST)
        with fastdds.reserving_ports(lost.node):
            lost.close(fastdds.PORT_LOST)
            self._core.supervisor.stop(fastdds.RECONNECTED)
            self._contexts.enter_context(ros_context(self._ros_arguments, context := Context()))
            self._running = PolicyNode(self._core, context)
        self._running.ignore_old_instructions(lost)


def simulator_arguments(parameters: Parameters, profile: Profile, options: Sequence[str]) -> list[str]:
    """The `flower-vla sim` command line for this robot, up to its ROS arguments. It is empty if `sim` is not set."""
    if not parameters.sim:
        return []
    from flower_vla_ros.sim.tasks import TASKS

    gazebo = parameters.sim == "gazebo"
    tasks = {task.robot.profile: name for name, task in TASKS.items() if task.robot.mobile or not gazebo}
    if profile.name not in tasks:
        raise FlowerError(
            f"sim is {parameters.sim}, which has the robots {list(tasks)}, not {profile.name}. Remove sim:=."
        )
    arguments = ["sim", "--task", tasks[profile.name], "--seed", str(max(parameters.seed, 0)), *options]
    if gazebo:
        from flower_vla_ros.sim.gazebo.programs import find_programs

        find_programs()
        arguments += ["--gazebo"]
    arguments += ["--clock"] * parameters.use_sim_time + ["--lockstep"] * parameters.lockstep + ["--ros-args"]
    # The simulator's instruction must not replace one that the user gave.
    return arguments + ["-r", f"{NODE_NAME}/instruction:=sim/instruction"] * bool(parameters.instruction)
