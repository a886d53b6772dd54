"""Compares the motion that was commanded with the motion that is measured, for joints, poses and twists."""

from dataclasses import dataclass, field

import numpy as np

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.control.limits.command_limiter import Measured
from flower_vla_ros.control.monitors.motion_errors import SAMPLE_S, PositionErrors, TwistErrors
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.angles import short_way
from flower_vla_ros.robots.channels import CARTESIAN, POSE, TWIST, Values
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import RobotModel

_SMOOTHING_S = 0.15
"""The time constant of the filter that keeps an encoder's noise from passing for progress."""
_PROGRESS_SHARE, _UNANSWERED_SHARE = 0.1, 0.6
"""Of the following error: the motion that counts as progress, and the command that must make a robot move at all."""
_HALVES = {"m": slice(0, 3), "rad": slice(3, 6)}
_LEAD_SHARE = 0.8
"""A command is never more than `max_lead` ahead, so a blocked robot must be noticed below that."""


@dataclass(eq=False)
class _Part:
    """A joint, or the end effector's position or orientation. Its distances are in SI units."""

    label: str
    output: str
    columns: slice
    unit: str
    tolerance: float
    lead: float
    stalled_s: float = 0.0
    advance: Floats = field(default_factory=lambda: np.zeros(1))
    """How far it has moved since its last progress."""


class ObedienceMonitor:
    """Watches one stream of commands. Grippers may be held open by their load, and a base is not measured."""

    def __init__(
        self, profile: Profile, model: RobotModel, command: Values, measured: Measured, grace_s: float
    ) -> None:
        """For `grace_s`, the robot may still be carrying out the commands of an earlier stream."""
        self._profile, self._safety, self._turns = profile, profile.safety, model.full_turns
        self._measured, self._measured_ns, self._grace_s = measured, 0, grace_s
        self._joints = [name for name in profile.joints if name in command]
        outputs = {name: output.topic for output in profile.outputs for name in output.channels}
        self._parts: list[_Part] = []
        for index, name in enumerate(self._joints):
            joint = profile.joints[name]
            lead = model.limits[name].rates.lead / joint.per_si
            self._add_part(f"Joint {name}", outputs[name], slice(index, index + 1), joint.si_unit, lead)
        count, effector = len(self._joints), profile.end_effector
        self._cartesian = bool(CARTESIAN.intersection(command))
        self._twists = TwistErrors(profile.safety, effector) if effector and TWIST[0] in command else None
        if effector and self._cartesian:
            topic = outputs[TWIST[0] if self._twists else POSE[0]]
            halves = (("position", 0, "m", effector.linear), ("orientation", 3, "rad", effector.angular))
            for name, first, unit, rates in halves:
                columns, lead = slice(count + first, count + first + 3), np.inf if self._twists else rates.lead
                self._add_part(f"The end effector's {name}", topic, columns, unit, lead)
        size = count + 6 * self._cartesian
        self._positions = PositionErrors(profile.safety, size)
        self._unsmoothed, self._told, self._elapsed_s = np.zeros(size), np.zeros(6), 0.0
        self._gap: Floats = np.zeros(size)
        self._answered: set[str] = set()
        """The outputs whose joints or end effector have been seen to move."""

    def observe(self, command: Values, measured: Measured, measured_ns: int, elapsed_s: float) -> StopCause | None:
        """Call it on each tick, with the command that has been in force since the last one."""
        self._elapsed_s += elapsed_s
        if self._twists:
            self._told += np.array([command[name] for name in TWIST]) * elapsed_s
        if self._elapsed_s < SAMPLE_S or not self._parts:
            return None
        elapsed_s, told, self._elapsed_s, self._told = self._elapsed_s, self._told, 0.0, np.zeros(6)
        moved = self._motion(self._measured, measured)
        self._measured, self._gap = measured, self._gap_to(command, measured)
        self._positions.update(self._gap, moved, elapsed_s)
        counts, self._grace_s = self._grace_s <= 0, self._grace_s - elapsed_s
        stray = self._positions.stray = self._positions.stray * counts
        if self._twists:
            self._twists.update(told, moved[-6:], elapsed_s)
            self._twists.stray *= counts
            stray = np.concatenate([stray[:-6], self._twists.stray])
            self._gap[-6:] = self._twists.unconfirmed * (told * self._twists.unconfirmed > 0)

        self._unsmoothed += moved
        smooth = self._unsmoothed * min(elapsed_s / _SMOOTHING_S, 1)
        self._unsmoothed -= smooth
        for part in self._parts:
            counted_s = 0.0 if self._is_idle(part, told / elapsed_s) else elapsed_s
            if cause := self._strayed(part, stray[part.columns]) or self._stalled(part, smooth, counted_s):
                return cause
        is_new, self._measured_ns = measured_ns != self._measured_ns, measured_ns
        return self._twists.blind_problem(measured.pose) if self._twists and measured.pose and is_new else None

    def explains(self, command: Values, measured: Measured, *, lagging: bool) -> bool:
        """Whether a robot that sags, or with `lagging` is still on its way, could be here under this command."""
        if not command or not set(self._joints) <= command.keys() or (self._cartesian and not measured.pose):
            return False
        gap = self._gap_to(command, measured)
        error = self._safety.max_following_error
        return all(
            _length(gap[part.columns]) <= error.of(part.unit) + (part.lead if lagging else 0) for part in self._parts
        )

    def relief(self, command: Values) -> Values:
        """Goals at which the robot no longer presses. The parts that do follow keep their commands, or they'd sag."""
        measured, goals = self._measured, {name: command[name] for name in self._joints}
        pressing = [_length(self._gap[part.columns]) > part.tolerance / 2 for part in self._parts]
        goals |= {name: measured.commands[name] for name, flag in zip(self._joints, pressing, strict=False) if flag}
        if POSE[0] in command and measured.pose:
            poses = [measured.pose if flag else Pose.from_values(command) for flag in pressing[-2:]]
            goals |= Pose(poses[0].position, poses[1].orientation).values()
        return goals

    def _add_part(self, label: str, output: str, columns: slice, unit: str, lead: float) -> None:
        tolerance = min(self._safety.max_following_error.of(unit), _LEAD_SHARE * lead)
        self._parts.append(_Part(label, output, columns, unit, tolerance, lead))

    def _gap_to(self, command: Values, measured: Measured) -> Floats:
        target = Pose.from_values(command) if POSE[0] in command else measured.pose
        return self._motion(measured, Measured(command, target))

    def _motion(self, origin: Measured, to: Measured) -> Floats:
        joints = [
            short_way(to.commands[name] - origin.commands[name], self._turns.get(name))
            / self._profile.joints[name].per_si
            for name in self._joints
        ]
        if self._cartesian and origin.pose and to.pose:
            return np.concatenate([joints, np.zeros(6) if origin.pose is to.pose else origin.pose.motion_to(to.pose)])
        return np.array(joints)

    def _is_idle(self, part: _Part, twist: Floats) -> bool:
        """Next to no twist, as between two chunks, neither presses nor shows that the robot is free."""
        if not (self._twists and part in self._parts[-2:]):
            return False
        return _length(twist[_HALVES[part.unit]]) * self._safety.max_blocked_s < part.tolerance

    def _strayed(self, part: _Part, stray: Floats) -> StopCause | None:
        limit = self._safety.max_following_error.of(part.unit)
        if (distance := _length(stray)) <= limit:
            return None
        message = (
            f"{part.label} has moved by {distance:.3f} {part.unit} that it was not told to, and "
            f"safety.max_following_error is {limit:g}. Check that nothing else moves the robot, and that {part.output} "
            "commands the same joints or link as are measured."
        )
        return StopCause(Code.MOVED_UNCOMMANDED, message, part.label)

    def _stalled(self, part: _Part, smooth: Floats, elapsed_s: float) -> StopCause | None:
        gap, part.advance = self._gap[part.columns], part.advance + smooth[part.columns]
        distance = _length(gap)
        if _length(part.advance) > _PROGRESS_SHARE * part.tolerance:
            if distance < part.tolerance or part.advance @ gap > 0:
                self._on_progress(part)
            part.advance = np.zeros(1)
        answered = part.output in self._answered
        behind = distance > part.tolerance * (1 if answered else _UNANSWERED_SHARE)
        # The time runs down only gradually, so that a command that swings past a dead robot doesn't excuse it.
        part.stalled_s = max(part.stalled_s + (elapsed_s if behind else -elapsed_s / 2), 0)
        if part.stalled_s <= (self._safety.max_blocked_s if answered else self._safety.max_response_s):
            return None
        found = f"{part.label} is {distance:.3f} {part.unit} short of its command"
        if answered:
            message = (
                f"{found}, and has come no nearer for safety.max_blocked_s, {self._safety.max_blocked_s:g} s. Clear "
                f"its way, and check the controller of {part.output}. If it only sags, raise "
                "safety.max_following_error."
            )
            return StopCause(Code.BLOCKED, message, part.label)
        message = (
            f"{found}, and nothing on {part.output} has moved within safety.max_response_s, "
            f"{self._safety.max_response_s:g} s. Check that its controller is active and its motors are on."
        )
        return StopCause(Code.NOT_FOLLOWING, message, part.label)

    def _on_progress(self, part: _Part) -> None:
        self._answered.add(part.output)
        part.stalled_s = 0.0
        if self._twists and part in self._parts[-2:]:
            self._twists.unconfirmed[_HALVES[part.unit]] = 0


def _length(vector: Floats) -> float:
    return float(vector @ vector) ** 0.5
