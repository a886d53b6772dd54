"""A scripted solution of the pick tasks: a feedback law of the present state, with no phases, timers or memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.channels import BASE, TWIST, Values
from flower_vla_ros.sim.mujoco.controllers import driven
from flower_vla_ros.sim.mujoco.kinematics import Kinematics, ToolPose
from flower_vla_ros.sim.mujoco.world import State
from flower_vla_ros.sim.tasks import CUBE_RESTING_M, CUBE_SIDE_M, FINGER_TRAVEL_M, Task

RATE_HZ = 10.0
PERIOD_S = 1 / RATE_HZ

_CARRY_M = 0.125
_DOWN = np.array([0.0, 1.0, 0.0, 0.0])
_HOVER_M = 0.12
_PARKING = np.array([0.54, -0.16])
"""Where the mobile robot wants the cube, in the frame of `base_link`."""
_JOINT_STEP_RAD = 0.1
_FINGER_STEP_M = 0.02


@dataclass(frozen=True)
class Move:
    """What to do in the next period."""

    joints: Floats
    """The joint targets for the end of the period, in the order of `Robot.joints`."""
    tool: Floats
    """The same motion of the picking arm, as the tool's translation and rotation vector along the base's axes."""
    base: Floats
    """Forward and yaw velocity."""
    holding: bool

    @property
    def finished(self) -> bool:
        return self.holding and abs(self.tool[2]) < 0.002


class Expert:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._kinematics = Kinematics(task.robot)
        self._home = np.array(task.robot.home)
        self._arm = task.robot.picking
        self._ready = self._kinematics.pose(self._home[self._arm]).position
        self._resting = CUBE_RESTING_M - task.base_height_m

    def move(self, state: State) -> Move:
        tool = self._kinematics.pose(state.joints[self._arm])
        cube, finger = self._in_base(state.cube, state.base), state.joints[-1]
        base: Floats = np.zeros(2)
        holding = _held(cube - tool.position, finger)
        if holding:
            goal, close = np.append(tool.position[:2], self._resting + _CARRY_M), True
        else:
            nearness = 1.0
            if self._task.robot.mobile:
                base, nearness = _park(cube)
                cube = self._in_base(state.cube, driven(state.base, base, PERIOD_S))
            goal, close = _approach(tool.position, cube, finger)
            goal = self._ready + nearness * (goal - self._ready)

        error = tool.motion_to(ToolPose(goal, _DOWN))
        linear = _saturated(error[:3], 7.0, 0.28) if holding else _saturated(error[:3], 4.5, 0.22)
        motion = PERIOD_S * np.concatenate([linear, _saturated(error[3:], 4.0, 0.6)])
        arm = state.joints[self._arm]
        step = self._kinematics.reach(arm, tool.moved(motion)) - arm
        slowing = max(1.0, float(np.abs(step).max()) / _JOINT_STEP_RAD)
        joints = self._home.copy()
        joints[self._arm] = arm + step / slowing
        joints[-1] = 0.0 if close else FINGER_TRAVEL_M
        return Move(joints, motion / slowing, base, holding)

    def rehearse(self, state: State) -> Iterator[tuple[State, Move]]:
        """Yields each future state with the move from it, endlessly, assuming that every move is carried out
        exactly."""
        while True:
            move = self.move(state)
            yield state, move
            state = self._after(state, move)

    def channels(self, move: Move) -> Values:
        """Expresses a move as values for the channels of every action space."""
        names = (*self._task.robot.joints, *TWIST, *BASE)
        return dict(zip(names, np.concatenate([move.joints, move.tool / PERIOD_S, move.base]).tolist(), strict=True))

    def _after(self, state: State, move: Move) -> State:
        offset = self._in_base(state.cube, state.base) - self._kinematics.pose(state.joints[self._arm]).position
        finger, joints = state.joints[-1], move.joints.copy()
        joints[-1] = np.clip(joints[-1], finger - _FINGER_STEP_M, finger + _FINGER_STEP_M)
        if _between_fingers(offset):
            joints[-1] = max(joints[-1], CUBE_SIDE_M / 2)
        cube = state.cube + np.array([0, 0, move.tool[2] * move.holding])
        return State(joints, driven(state.base, move.base, PERIOD_S), cube)

    def _in_base(self, point: Floats, base: Floats) -> Floats:
        x, y, cos, sin = point[0] - base[0], point[1] - base[1], math.cos(base[2]), math.sin(base[2])
        return np.array([cos * x + sin * y, cos * y - sin * x, point[2] - self._task.base_height_m])


def _between_fingers(offset: Floats) -> bool:
    return bool(abs(offset[0]) < 0.03 and abs(offset[1]) < 0.03 and abs(offset[2]) < 0.028)


def _held(offset: Floats, finger_m: float) -> bool:
    return _between_fingers(offset) and 0.018 < finger_m < 0.037


def _approach(tool: Floats, cube: Floats, finger_m: float) -> tuple[Floats, bool]:
    """Where the tool should head, and whether to close. It comes down a funnel, and climbs out if it is beside it."""
    offset = cube - tool
    distance, height = math.hypot(*offset[:2]), -offset[2]
    arrived = distance < 0.02 and height < 0.018
    closing = _between_fingers(offset) and finger_m < FINGER_TRAVEL_M - 0.01
    close = (arrived or closing) and finger_m > 0.018
    clearance = _HOVER_M * _ramp(distance, 0.015, 0.12)
    if not close:
        clearance = max(clearance, 0.07 * _ramp(finger_m, 0.05, 0.035))
    # Moving sideways below the cubes' tops would push them about.
    sideways = max(_ramp(height, 0.02, 0.06), _ramp(distance, 0.04, 0.025))
    clearance = max(clearance, 0.08 * (1 - sideways))
    return np.append(tool[:2] + sideways * offset[:2], cube[2] + clearance), close


def _park(cube: Floats) -> tuple[Floats, float]:
    """The base's velocity, and how far the arm should go for the cube, from 0 to 1."""
    error = cube[:2] - _PARKING
    distance = math.hypot(*error)
    x, y = _saturated(error * _ramp(distance, 0.02, 0.08), 3.0, 0.35)
    # A wheeled base can move a point ahead of its axle in any direction.
    yaw = y / max(cube[0], _PARKING[0])
    return np.array([x + yaw * _PARKING[1], yaw]), _ramp(distance, 0.3, 0.1)


def _ramp(value: float, zero: float, one: float) -> float:
    """Smoothly from 0 at `zero` to 1 at `one`."""
    share = min(max((value - zero) / (one - zero), 0.0), 1.0)
    return share * share * (3 - 2 * share)


def _saturated(error: Floats, gain_hz: float, speed: float) -> Floats:
    """A velocity in proportion to a small error, which levels off at `speed`."""
    size = math.hypot(*error)
    return error * (speed * math.tanh(gain_hz * size / speed) / size) if size else error
