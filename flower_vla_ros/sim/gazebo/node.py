"""The simulator's node for Gazebo.

It executes commands and runs the episodes, while the bridge publishes the sensors.
"""

import subprocess
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.sim.gazebo.description import servo_joints, servo_targets
from flower_vla_ros.sim.gazebo.world import GazeboWorld
from flower_vla_ros.sim.mujoco.world import STEP_NS
from flower_vla_ros.sim.ros.node import SimNode, SimSettings
from flower_vla_ros.sim.tasks import CUBE_COLOURS, Layout

_SERVO_STEPS = 2
_PATIENCE_S = 30
_RESET_PERIOD_NS = 200_000_000
_NEVER_NS = 2**63


class GazeboSim(SimNode):
    """Sends Gazebo only positions, so that the robot stops if anything dies.

    Gazebo's own base controllers never time out.
    """

    world: GazeboWorld

    def __init__(
        self,
        settings: SimSettings,
        on_finished: Callable[[], None],
        world: GazeboWorld,
        place_cubes: Callable[[Layout], "subprocess.Popen[bytes]"],
    ) -> None:
        self._place_cubes, self._reset_due_ns = place_cubes, 0
        super().__init__(settings, on_finished, world)
        self.timer.cancel()  # Joint states are the clock.

    def _advertise_sensors(self) -> None:
        self._servos = self.create_publisher(JointTrajectory, "sim/servo_targets", 1)
        self.create_subscription(JointState, self._profile.joint_states[0].topic, self._on_joints, 1)
        for colour in CUBE_COLOURS:
            self.create_subscription(PoseStamped, f"sim/{colour}_cube", partial(self._on_cube, colour), 1)

    def _on_cube(self, colour: str, message: Any) -> None:
        place = message.pose.position
        self.world.cubes[colour] = np.array([place.x, place.y, place.z])

    def _on_joints(self, message: Any) -> None:
        world = self.world
        # Another publisher's joint states must not move this clock.
        if len(world.cubes) < len(CUBE_COLOURS) or "base_yaw" not in message.name:
            return
        steps = round((stamp_ns(message) - world.time_ns) / STEP_NS)
        world.measure(dict(zip(message.name, message.position, strict=True)))
        if steps < 0:
            world.time_ns = stamp_ns(message)
            self.reset()
        elif steps >= _SERVO_STEPS:
            self._keep_policy_reset()
            world.step(steps)
            targets = JointTrajectoryPoint(
                positions=servo_targets(world.task.robot, world.drives.joints, world.drives.base)
            )
            self._servos.publish(JointTrajectory(joint_names=servo_joints(world.task.robot), points=[targets]))
            next(self._preparation, None)
            self._keep_score()

    def _now_ns(self) -> int:
        return self.world.time_ns

    def _announce_episode(self) -> None:
        self._quiet_until_ns, self._preparation = _NEVER_NS, self._prepare()
        self._reset_due_ns = 0

    def _keep_policy_reset(self) -> None:
        """While the robot returns to its start it obeys no command, which the policy node would take for a fault."""
        due = self._quiet_until_ns == _NEVER_NS and self.world.time_ns >= self._reset_due_ns
        if due and self._policy_reset.service_is_ready():
            self._policy_reset.call_async(Trigger.Request())
            self._reset_due_ns = self.world.time_ns + _RESET_PERIOD_NS

    def _prepare(self) -> Iterator[None]:
        """Sets the scene, a little at each servo period, and then tells the policy."""
        world = self.world
        if not (yield from self._wait(lambda: world.robot_is_placed, _PATIENCE_S + np.abs(world.state.base).max())):
            raise FlowerError("The robot is caught on something, and can't return to its start. Restart Gazebo.")
        for attempt in range(4):
            if (yield from self._wait(lambda: world.cubes_are_placed, 0.5 * bool(attempt))):
                break
            call = self._place_cubes(world.layout)
            while call.poll() is None:
                yield
        else:
            raise FlowerError(
                "Gazebo does not report the cubes in their places, as happens after Harmonic's own reset. "
                "Restart it, and reset with the service sim/reset."
            )
        # No frame of the old scene may still be on its way.
        yield from self._wait(lambda: False, 0.2)
        self._instruction.publish(String(data=world.layout.instruction))
        if self._policy_reset.service_is_ready():
            yield from self._wait(self._policy_reset.call_async(Trigger.Request()).done, 2)
        world.returning, self._quiet_until_ns = False, world.time_ns + _SERVO_STEPS * STEP_NS

    def _wait(self, condition: Callable[[], bool], limit_s: float) -> Generator[None, None, bool]:
        deadline_ns = self.world.time_ns + limit_s * 1e9
        while not condition() and self.world.time_ns < deadline_ns:
            yield
        return condition()
