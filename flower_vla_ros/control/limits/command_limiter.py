"""Applies all limits to one continuous stream of commands, which starts from the measured pose."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from flower_vla_ros.control.limits.cartesian import CartesianLimiter
from flower_vla_ros.control.limits.joints import GripperLimiter, Hits, JointLimiter, VelocityLimiter
from flower_vla_ros.control.limits.tip import TipLimiter
from flower_vla_ros.control.limits.workspace import WorkspaceMonitor
from flower_vla_ros.robots.angles import nearest_equivalent
from flower_vla_ros.robots.channels import CARTESIAN, POSE, TWIST, Kind, Values
from flower_vla_ros.robots.command_topics import GOAL_TYPES
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import RobotModel

_APPROACH_SHARE = 0.25
_ROUNDING_S = 1e-12
_RESTING_S = 1e-6
_LONGEST_RETREAT_S = 2.0


@dataclass(frozen=True)
class Measured:
    commands: Values
    """For each joint and gripper, the command that would keep it where it is."""
    pose: Pose | None


@dataclass
class _Retreat:
    goals: Values
    measured: Measured
    elapsed_s: float = 0.0
    resting_steps: int = 0


class CommandLimiter:
    """Commands all channels of each output that has a `driven` one. The other channels stay where they began."""

    def __init__(
        self,
        profile: Profile,
        model: RobotModel,
        driven: Collection[str],
        measured: Measured,
        sent: Values,
        binary: Collection[str],
        hits: Hits,
    ) -> None:
        """`sent` holds the commands that the robot is still following. The stream continues from them smoothly."""
        start = measured.commands | sent
        self._profile = profile
        self._blended_s = 0.0
        self._guided: set[str] = set()
        self._retreat: _Retreat | None = None
        self.joints: dict[str, JointLimiter] = {}
        self._grippers: dict[str, GripperLimiter] = {}
        self._base: dict[str, VelocityLimiter] = {}
        self.effector: CartesianLimiter | None = None
        for output in profile.outputs_for(driven):
            for channel in (profile.channels[name] for name in output.channels):
                name = channel.group if channel.kind is Kind.MIMIC else channel.name
                if channel.kind is Kind.JOINT:
                    limits = model.limits[name]
                    self.joints[name] = JointLimiter(name, limits, start[name], profile.period_s, hits)
                elif gripper := profile.grippers.get(name):
                    self._grippers[name] = GripperLimiter(
                        gripper, start[name], binary=name in binary, by_goals=output.type in GOAL_TYPES
                    )
                elif channel.kind is Kind.BASE:
                    self._base[name] = VelocityLimiter(name, getattr(profile.base, name.removeprefix("base.")), hits)
            if CARTESIAN.intersection(output.channels) and profile.end_effector and measured.pose:
                timeout_s = output.controller_timeout_s if set(TWIST).intersection(output.channels) else None
                target = Pose.from_values(sent) if POSE[0] in sent else measured.pose
                self.effector = CartesianLimiter(profile.end_effector, target, measured.pose, timeout_s, hits)
        chain = model.chain if model.chain and self.joints.keys() & model.chain.moving else None
        self._tip = TipLimiter(profile, chain, self.joints, hits) if chain else None
        only_measured = profile.end_effector if self.joints and not model.chain else None
        self.workspace = WorkspaceMonitor(only_measured.workspace) if only_measured else None
        """For joints whose tip can't be computed, and which therefore can't be kept inside the workspace."""

    def step(self, goals: Mapping[str, float], measured: Measured, elapsed_s: float) -> Values:
        """The next command. A channel without a goal comes to rest."""
        # A late tick must not move further than usual, because the controller would get there in one period.
        dt_s = min(elapsed_s, self._profile.period_s)
        pose = Pose.from_values(goals) if POSE[0] in goals else None
        share = self._speed_share(goals, pose, dt_s)
        velocities = {
            name: joint.wanted_velocity(goals[name], measured.commands[name], dt_s, share)
            for name, joint in self.joints.items()
            if name in goals
        }
        if self._tip:
            velocities |= self._tip.limited(velocities, measured.commands, dt_s)
        self._move_joints(velocities, dt_s)
        for name, gripper in self._grippers.items():
            gripper.step(goals.get(name), dt_s)
        for name, axis in self._base.items():
            axis.step(goals.get(name), dt_s, share)
        if self.effector:
            if pose:
                self.effector.goal = pose
            elif TWIST[0] in goals:
                self.effector.push(np.array([goals.get(name, 0.0) for name in TWIST]), dt_s)
            self.effector.step(self._effector_period_s(dt_s), share)
        return self.command

    def release(self) -> None:
        """Gives up all goals. Velocities stay as they are until the next `step` or `brake`."""
        for gripper in self._grippers.values():
            gripper.freeze()
        if self.effector:
            self.effector.release(self._profile.period_s)

    def retreat(self, goals: Values, measured: Measured) -> None:
        """Makes `brake` come to rest at `goals`, so that the hold of a blocked robot does not keep pressing."""
        self._retreat, self._guided, self._blended_s = _Retreat(goals, measured), set(goals), math.inf

    def brake(self, elapsed_s: float) -> Values:
        """The next command of a stop within the acceleration limits. It needs no measurement."""
        if retreat := self._retreat:
            command = self.step(retreat.goals, retreat.measured, elapsed_s)
            retreat.elapsed_s += elapsed_s
            # One step at rest may be only the turning point.
            retreat.resting_steps = retreat.resting_steps + 1 if self.braking_s < _RESTING_S else 0
            if retreat.resting_steps > 1 or retreat.elapsed_s > _LONGEST_RETREAT_S:
                self._retreat = None
            return command
        dt_s, self._guided = min(elapsed_s, self._profile.period_s), set()
        self._move_joints(self._tip.braked(dt_s) if self._tip else {}, dt_s)
        for gripper in self._grippers.values():
            gripper.step(None, dt_s)
        for axis in self._base.values():
            axis.step(None, dt_s, 1.0)
        if self.effector:
            self.effector.brake(self._effector_period_s(dt_s))
        return self.command

    @property
    def braking_s(self) -> float:
        """How long braking takes from the current velocities."""
        parts: list[JointLimiter | VelocityLimiter | CartesianLimiter] = [*self.joints.values(), *self._base.values()]
        parts += [self.effector] if self.effector else []
        return max((part.braking_s() for part in parts), default=0.0)

    @property
    def can_hold(self) -> bool:
        """Whether `freeze` would keep to the acceleration limits."""
        return not self._retreat and self.braking_s <= self._profile.period_s + _ROUNDING_S

    def unwrapped(self, measured: Measured) -> Values:
        """The measured position of each joint whose driver wraps it, counted in whole turns as its commands were."""
        return {
            name: nearest_equivalent(measured.commands[name], joint.position, joint.limits.full_turn)
            for name, joint in self.joints.items()
            if joint.wraps
        }

    def freeze(self) -> Values:
        """Stops at once and returns the hold, in which positions stay at the last command and velocities are zero."""
        for joint in self.joints.values():
            joint.velocity = 0.0
        for axis in self._base.values():
            axis.velocity = 0.0
        for gripper in self._grippers.values():
            gripper.freeze()
        if self.effector:
            self.effector.freeze()
        return self.command

    @property
    def command(self) -> Values:
        command = {name: joint.position for name, joint in self.joints.items()}
        for name, gripper in self._grippers.items():
            command |= dict.fromkeys((name, *self._profile.grippers[name].mimics), gripper.command)
        command |= {name: axis.velocity for name, axis in self._base.items()}
        return command | self.effector.command if self.effector else command

    def _move_joints(self, velocities: Values, dt_s: float) -> None:
        for name, joint in self.joints.items():
            joint.move(velocities.get(name, 0.0), dt_s)

    def _effector_period_s(self, dt_s: float) -> float:
        """A twist stays in force for the coming period, however long the last one was."""
        return self._profile.period_s if TWIST[0] in self.command else dt_s

    def _speed_share(self, goals: Mapping[str, float], pose: Pose | None, dt_s: float) -> float:
        """The share of the speed limits that applies. It rises over the blend-in, but stays low while a goal is far."""
        blend_s = self._profile.safety.blend_s
        far = {name for name, joint in self.joints.items() if name in goals and joint.is_far_from(goals[name])}
        if pose and self.effector and self.effector.is_far_from(pose):
            far.add(POSE[0])
        if far - self._guided:
            # A leader that starts late, or returns from a silence, may be anywhere.
            self._blended_s = 0.0
        self._guided = set(goals)
        if self._blended_s >= blend_s:
            return 1.0
        if not (far and self._blended_s >= _APPROACH_SHARE * blend_s):
            self._blended_s += dt_s
        return min(self._blended_s / blend_s, 1.0)
