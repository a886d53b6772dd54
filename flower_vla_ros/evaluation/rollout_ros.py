"""Runs one episode through the real policy node and the simulator's node, which talk over ROS 2 in lockstep."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from rclpy.executors import SingleThreadedExecutor

from flower_vla_ros.common.environment import isolated_environment
from flower_vla_ros.control.core import Core
from flower_vla_ros.control.parameters import Parameters, Schedule
from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.control.status import describe_status
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.environment import MujocoEnvironment, Reading
from flower_vla_ros.evaluation.rollout import DirectRunner, Driver, Rollout
from flower_vla_ros.ros.lockstep.node import LockstepNode
from flower_vla_ros.ros.runtime import now, ros_context
from flower_vla_ros.sim.ros.lockstep import LockstepSim
from flower_vla_ros.sim.ros.node import SimSettings

_PATIENCE_S = 60
"""How long to wait for messages. A prediction may take any time."""


@dataclass
class _RosDriver:
    sim: LockstepSim
    node: LockstepNode
    executor: SingleThreadedExecutor
    supervisor: Supervisor

    def command(self, reading: Reading, frames: Mapping[str, Frame]) -> None:
        """The simulator's node reads the robot, and commands it, by itself."""
        self.sim.offer(frames)
        since_s = time.monotonic()
        while not self.sim.obey():
            self.executor.spin_once(timeout_sec=0.05)
            if self.node.error:
                raise self.node.error
            if self.node.predicting:
                since_s = time.monotonic()
            elif time.monotonic() > since_s + _PATIENCE_S:
                status = describe_status(self.supervisor, now(self.node.node))
                raise FlowerError(f"The node has not answered a step for {_PATIENCE_S} s. Its status is {status!r}")


class RosRunner(DirectRunner):
    """Each episode has new nodes, as it has a new supervisor on the direct route."""

    _environment: MujocoEnvironment

    def run(self, episode: int) -> Rollout:
        # Two evaluations may come to share a domain, so even the clock is in a namespace.
        namespace, size = f"/flower_eval_{os.getpid()}", self._policy.spec.image_size
        quiet = ["--log-level", "error", "--disable-external-lib-logs", "--disable-rosout-logs"]
        with ExitStack() as stack:
            # An evaluation must not reach a robot.
            stack.enter_context(_environment_variables(isolated_environment()))
            stack.enter_context(ros_context(["--ros-args", "-r", f"/clock:={namespace}/clock", *quiet]))
            settings = SimSettings(task=self._task, width=size, height=size)
            self._sim = LockstepSim(settings, world=self._environment.world, namespace=namespace)
            stack.callback(self._sim.destroy_node)
            self._sim.timer.cancel()
            return super().run(episode)

    @contextmanager
    def _driver(self, schedule: Schedule, instruction: str) -> Iterator[Driver]:
        parameters = Parameters(
            **schedule.model_dump(),
            instruction=instruction,
            autostart=True,
            lockstep=True,
            delay_ms=self._conditions.delay_ms,
            namespace=self._sim.get_namespace(),
        )
        with closing(Core(parameters, self._environment.profile)) as core:
            core.supervisor.set_policy(self._policy)
            with closing(LockstepNode(core)) as node:
                executor = SingleThreadedExecutor()
                executor.add_node(self._sim)
                executor.add_node(node.node)
                try:
                    yield _RosDriver(self._sim, node, executor, core.supervisor)
                finally:
                    executor.shutdown()


@contextmanager
def _environment_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets these variables for the block, and then restores the whole environment."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
