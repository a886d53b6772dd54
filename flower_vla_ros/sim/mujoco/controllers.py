"""A simulated robot's own controllers: they turn commands into servo targets, one physics step at a time."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, checked_array
from flower_vla_ros.robots.channels import BASE, POSE, TWIST
from flower_vla_ros.sim.mujoco.kinematics import Kinematics, ToolPose
from flower_vla_ros.sim.mujoco.model import STEP_S
from flower_vla_ros.sim.tasks import Robot

COMMAND_TIMEOUT_S = 0.25
"""A velocity command lasts this long, so the robot comes to rest when commands stop."""
_BASE_SPEED = np.array([1.0, 2.0])
_BASE_ACCELERATION = np.array([8.0, 20.0])


class Drives:
    """Each command replaces the last one for the joints that it concerns. A refused command changes nothing."""

    def __init__(self, robot: Robot, low: Floats, high: Floats, speed: Floats) -> None:
        self._robot, self._low, self._high, self._max_step = robot, low, high, speed * STEP_S
        self._kinematics = Kinematics(robot)
        self._arm = robot.picking
        self.hold(np.array(robot.home), np.zeros(3))

    def hold(self, joints: Floats, base: Floats) -> None:
        """Forget all commands, and stay at these positions."""
        self.joints = np.array(joints, dtype=float)
        self.base = np.array(base, dtype=float)
        self._plan = self.joints[None].copy()
        self._base_velocity = np.zeros(2)
        self._base_command = np.zeros(2)
        self._base_steps = 0

    def command(self, values: Mapping[str, float], duration_s: float) -> None:
        """Applies channel values as the policy node sends them. Positions are reached after `duration_s`."""
        if names := [name for name in self._robot.joints if name in values]:
            self.follow(names, [duration_s], [[values[name] for name in names]])
        if BASE[0] in values:
            self.drive(*(values[name] for name in BASE))
        if TWIST[0] in values:
            self.move_tool([values[name] for name in TWIST])
        if POSE[0] in values:
            self.reach([values[name] for name in POSE[:3]], [values[name] for name in POSE[3:]], duration_s)

    def follow(self, names: Sequence[str], times_s: ArrayLike, positions: ArrayLike) -> None:
        """Move linearly from the present targets through the points, and hold the last."""
        columns = self._columns(names)
        times = checked_array("time_from_start", times_s, (None,)).astype(float)
        points = checked_array("positions", positions, (len(times), len(names)))
        if not len(times) or times[0] < 0 or (np.diff(times) <= 0).any() or times[-1] > 60:
            raise FlowerError(f"The trajectory's times are {times[:8]}. Send at least one, rising within 0 to 60 s.")
        steps = STEP_S * np.arange(1, max(1, math.ceil(times[-1] / STEP_S - 1e-3)) + 1)
        knots, values = np.append(-1e-9, times), np.vstack([self.joints[columns], points])
        self._replace(columns, np.column_stack([np.interp(steps, knots, column) for column in values.T]))

    def move_tool(self, twist: ArrayLike) -> None:
        """Commands the tool's linear and angular velocity, along the base's axes."""
        motion = checked_array("twist", twist, (6,)).astype(float)
        # Points are solved in turn along the line, since one joint-space move would cut the corner.
        times = np.array([0.02, 0.1, COMMAND_TIMEOUT_S])
        points = [self.joints[self._arm]]
        start = self._kinematics.pose(points[0])
        for time_s in times:
            points.append(self._kinematics.reach(points[-1], start.moved(motion * time_s), 1 + (time_s > 0.02)))
        self.follow(self._robot.arms[-1].joints, times, points[1:])

    def reach(self, position: ArrayLike, quaternion: ArrayLike, duration_s: float = 0.0) -> None:
        """Move the tool to a pose in the base's frame, and hold it."""
        turn = checked_array("orientation", quaternion, (4,)).astype(float)
        if abs(np.linalg.norm(turn) - 1) > 0.01:
            raise FlowerError(f"The orientation {turn} is not a unit quaternion. Normalise it.")
        goal = ToolPose(checked_array("position", position, (3,)).astype(float), turn / np.linalg.norm(turn))
        self.follow(
            self._robot.arms[-1].joints, [duration_s], [self._kinematics.reach(self.joints[self._arm], goal, 4)]
        )

    def drive(self, forward_m_s: float, yaw_rad_s: float) -> None:
        command = checked_array("the base's velocity", [forward_m_s, yaw_rad_s], (2,))
        self._base_command = np.clip(command, -_BASE_SPEED, _BASE_SPEED)
        self._base_steps = round(COMMAND_TIMEOUT_S / STEP_S)

    def step(self) -> None:
        """Advance `joints` and `base` by one physics step, within the robot's limits."""
        self.joints = np.minimum(np.maximum(self._plan[0], self.joints - self._max_step), self.joints + self._max_step)
        if len(self._plan) > 1:
            self._plan = self._plan[1:]
        if self._robot.mobile:
            change = self._base_command * (self._base_steps > 0) - self._base_velocity
            limit = _BASE_ACCELERATION * STEP_S
            self._base_velocity += np.minimum(np.maximum(change, -limit), limit)
            self._base_steps -= 1
            self.base = driven(self.base, self._base_velocity, STEP_S)

    def _columns(self, names: Sequence[str]) -> list[int]:
        known = self._robot.joints
        if not names or not set(names) <= set(known) or len(set(names)) < len(names):
            raise FlowerError(f"The command names the joints {list(names)}. Name some of {list(known)}, once each.")
        return [known.index(name) for name in names]

    def _replace(self, columns: list[int], rows: Floats) -> None:
        length = max(len(rows), len(self._plan))
        self._plan = self._plan[np.minimum(np.arange(length), len(self._plan) - 1)]
        rows = np.minimum(np.maximum(rows, self._low[columns]), self._high[columns])
        self._plan[:, columns] = rows[np.minimum(np.arange(length), len(rows) - 1)]


def driven(base: Floats, velocity: Floats, duration_s: float) -> Floats:
    """x, y and yaw after driving at a forward and a yaw velocity."""
    (x, y, yaw), (distance, turn) = base.tolist(), (velocity * duration_s).tolist()
    return np.array([x + distance * math.cos(yaw + turn / 2), y + distance * math.sin(yaw + turn / 2), yaw + turn])
