"""Recorded commands, and the action rows that would have produced them."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.channels import POSE, TWIST, VELOCITIES, Kind, Values
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile

Times = NDArray[np.int64]
STILL = 0.005
"""A change of position, or a velocity, up to this size counts as no motion.

It is in SI units, or a fraction of a gripper's range.
"""


@dataclass(frozen=True)
class Track:
    """One channel's commands, in time order. Each is in force until the next."""

    times_ns: Times
    values: Floats
    timeout_ns: float = math.inf
    """The time after which the robot's controller sets a velocity to zero."""

    def between(self, start_ns: int, end_ns: int) -> "Track":
        part = slice(*self.times_ns.searchsorted([start_ns, end_ns]))
        return Track(self.times_ns[part], self.values[part], self.timeout_ns)

    def before(self, times_ns: Times, otherwise: float) -> Floats:
        """The last command strictly before each time."""
        index = self.times_ns.searchsorted(times_ns) - 1
        return np.where(index < 0, otherwise, self.values[index])

    def integral(self, times_ns: Times) -> Floats:
        """The integral of a velocity, from its first command to each time."""
        index = np.maximum(self.times_ns.searchsorted(times_ns) - 1, 0)
        in_force_s = np.clip(times_ns - self.times_ns[index], 0, self.timeout_ns) / 1e9
        return self._travelled[index] + self.values[index] * in_force_s

    @cached_property
    def _travelled(self) -> Floats:
        in_force_s = np.minimum(np.diff(self.times_ns), self.timeout_ns) / 1e9
        return np.concatenate([[0], np.cumsum(self.values[:-1] * in_force_s)])


@dataclass(frozen=True)
class Commands:
    """The recorded commands of each channel, in the robot's units. No track is empty."""

    tracks: Mapping[str, Track]

    def between(self, start_ns: int, end_ns: int) -> "Commands":
        parts = {name: track.between(start_ns, end_ns) for name, track in self.tracks.items()}
        return Commands({name: track for name, track in parts.items() if len(track.values)})

    @property
    def channels(self) -> frozenset[str]:
        """The channels that have commands. Target poses also count as commands for the end effector's deltas."""
        return frozenset(self.tracks).union(TWIST if self._has_poses else ())

    def runs(self, max_gap_ns: int, step_ns: int) -> list[tuple[int, int]]:
        """The start and end of each stretch of commands without a gap.

        The last command of a stretch lasts one step, or the stretch's usual interval if that is longer.
        """
        if not self.tracks:
            return []
        times = np.unique(np.concatenate([track.times_ns for track in self.tracks.values()]))
        runs = np.split(times, np.flatnonzero(np.diff(times) > max_gap_ns) + 1)
        usual = [int(np.median(np.diff(run))) if len(run) > 1 else 0 for run in runs]
        return [(int(run[0]), int(run[-1]) + max(step_ns, last)) for run, last in zip(runs, usual, strict=True)]

    def motion(self, profile: Profile, start_ns: int, end_ns: int) -> tuple[int, int] | None:
        """The times of the first and the last command between these that move the robot."""
        times = []
        for name, track in self.tracks.items():
            part = track.between(start_ns, end_ns)
            if not len(part.values):
                continue
            if name in VELOCITIES:
                times += part.times_ns[abs(part.values) > STILL].tolist()
                continue
            still = STILL * _per_si(profile, name)
            # A gripper may be sent only its changes, so that its first command here is already one.
            (first,) = track.before(part.times_ns[:1], part.values[0])
            times += part.times_ns[abs(part.values - first) > still][:1].tolist()
            times += part.times_ns[np.flatnonzero(abs(part.values - part.values[-1]) > still)[-1:] + 1].tolist()
        return (min(times), max(times)) if times else None

    def rows(self, mapping: ActionMap, start_ns: int, steps: int, measured: Values) -> Floats:
        """[steps, channels], as `ActionMap.to_robot` gives them. A joint that has had no command stays `measured`."""
        rows = np.zeros((steps, len(mapping.channels)))
        edges = start_ns + mapping.step_ns * np.arange(steps + 1, dtype=np.int64)
        pose_steps = None
        for column, (name, lead) in enumerate(zip(mapping.channels, mapping.lead_steps, strict=True)):
            # Playback sends a leading channel's rows early.
            own = edges - lead * mapping.step_ns if lead else edges
            track, channel = self.tracks.get(name), mapping.profile.channels[name]
            if channel.kind is Kind.TWIST and self._has_poses:
                pose_steps = self._pose_steps(own) if pose_steps is None else pose_steps
                rows[:, column] = pose_steps[:, TWIST.index(name)]
            elif not channel.is_velocity:
                rows[:, column] = track.before(own[1:], measured[name]) if track else measured[name]
            elif track:
                rows[:, column] = np.diff(track.integral(own)) * (
                    1e9 / mapping.step_ns if channel.kind is Kind.BASE else 1
                )
        return rows

    @property
    def _has_poses(self) -> bool:
        return all(name in self.tracks for name in POSE)

    def _pose_steps(self, edges: Times) -> Floats:
        columns = [self.tracks[name].before(edges, self.tracks[name].values[0]) for name in POSE]
        poses = [Pose.from_values(dict(zip(POSE, row, strict=True))) for row in zip(*columns, strict=True)]
        return np.array([before.motion_to(after) for before, after in pairwise(poses)])


def _per_si(profile: Profile, name: str) -> float:
    if gripper := profile.grippers.get(name):
        return abs(gripper.open - gripper.closed)
    return profile.joints[name].per_si if name in profile.joints else 1.0


class CommandLog:
    """Gathers commands in any order, and leaves out those that the node would not send or the profile doesn't know."""

    def __init__(self, profile: Profile) -> None:
        self._timeouts_s = {
            name: output.controller_timeout_s or math.inf for output in profile.outputs for name in output.channels
        }
        self._known = {*profile.joints, *profile.grippers, *VELOCITIES, *POSE}
        self._columns: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))

    def add(self, time_ns: int, values: Values) -> None:
        for name, value in values.items():
            if name in self._known and math.isfinite(value):
                times, column = self._columns[name]
                times.append(time_ns)
                column.append(value)

    def commands(self) -> Commands:
        tracks = {}
        for name, (times, values) in self._columns.items():
            order = np.argsort(times, kind="stable")
            timeout_ns = self._timeouts_s.get(name, math.inf) * 1e9
            tracks[name] = Track(np.array(times)[order], np.array(values)[order], timeout_ns)
        return Commands(tracks)
