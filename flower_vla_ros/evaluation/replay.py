"""Compares what a policy predicts on a recording's observations with what was commanded there."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from flower_vla_ros.control.limits.conventions import base_frame_motion, twist_shares
from flower_vla_ros.data.episodes import needs_pose
from flower_vla_ros.data.open import find_recordings, open_recording
from flower_vla_ros.data.samples import Sample, Sampler, check_excludes
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, Policy
from flower_vla_ros.robots.action_map import ActionMap, as_commands, describe_channel
from flower_vla_ros.robots.angles import nearest_equivalent
from flower_vla_ros.robots.channels import TWIST, Kind
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import RobotModel


@dataclass(frozen=True)
class Comparison:
    """One chunk. Each array is [steps, channels], in the robot's units."""

    episode: str
    stamp_ns: int
    predicted: Floats
    recorded: Floats
    still: Floats
    """What holding still would command."""


class Replay:
    def __init__(self, policy: Policy, profile: Profile, selection: Selection, seed: int = 0) -> None:
        self._policy, self._selection, self.mapping = policy, selection, ActionMap(profile, policy.spec)
        self._sampler = Sampler(self.mapping, selection)
        self._random = np.random.default_rng(seed)

    def run(self, path: Path, episodes: int, every: int | None = None) -> Iterator[Comparison]:
        """Replays the first `episodes` usable episodes, or all if that is 0, and predicts once in `every` steps."""
        by_episode = groupby(self._samples(path), lambda pair: pair[0].episode)
        for _, samples in islice(by_episode, episodes or None):
            for sample, description in islice(samples, 0, None, every or self._policy.spec.play_steps):
                yield self._compare(sample, description)
        self._sampler.check_complete(path)

    def summarise(self, comparisons: list[Comparison]) -> dict[str, Any]:
        errors = abs(np.concatenate([chunk.predicted - chunk.recorded for chunk in comparisons]))
        motion = abs(np.concatenate([chunk.still - chunk.recorded for chunk in comparisons]))
        channels = {
            name: {
                "unit": self._unit(name),
                "mean_error": float(errors[:, column].mean()),
                "max_error": float(errors[:, column].max()),
                "mean_error_if_still": float(motion[:, column].mean()),
            }
            for column, name in enumerate(self.mapping.channels)
        }
        return {
            "episodes": list(dict.fromkeys(chunk.episode for chunk in comparisons)),
            "chunks": len(comparisons),
            "dropped_episodes": self._sampler.tally.dropped_episodes,
            "channels": channels,
        }

    def plot(self, comparisons: Iterable[Comparison]) -> Figure:
        """A panel for each channel, with the episodes end to end."""
        channels, step_s = self.mapping.channels, self.mapping.step_ns / 1e9
        chunks, starts_s, end_s = [], [], 0.0
        for _, group in groupby(comparisons, lambda chunk: chunk.episode):
            starts_s.append(end_s)
            for chunk in (episode := list(group)):
                since_s = starts_s[-1] + (chunk.stamp_ns - episode[0].stamp_ns) / 1e9
                chunks.append((since_s + step_s * np.arange(1, len(chunk.recorded) + 1), chunk))
                end_s = max(end_s, chunks[-1][0][-1])
        rows = -(-len(channels) // 2)
        figure = Figure(figsize=(14, 0.6 + 1.7 * rows))
        figure.subplots_adjust(0.06, 0.6 / figure.get_figheight(), 0.99, 1 - 0.5 / figure.get_figheight(), 0.12, 0.4)
        for column, name in enumerate(channels):
            axes = figure.add_subplot(rows, 2, 2 * (column % rows) + column // rows + 1)
            for kind, colour in (("recorded", "black"), ("predicted", "tab:orange")):
                lines = [np.column_stack([times_s, getattr(chunk, kind)[:, column]]) for times_s, chunk in chunks]
                axes.add_collection(LineCollection(lines, colors=colour, linewidths=1, label=kind))
                axes.plot(*np.array([line[0] for line in lines]).T, ".", color=colour, markersize=4)
            axes.vlines(starts_s[1:], 0, 1, transform=axes.get_xaxis_transform(), colors="lightgrey", zorder=0)
            axes.set_title(f"{name} ({self._unit(name)})", fontsize=10, parse_math=False, y=1)
        figure.supxlabel("seconds; each chunk begins at a dot")
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper center", ncols=2)
        return figure

    def _samples(self, path: Path) -> Iterator[tuple[Sample, str | None]]:
        for found in find_recordings([path]):
            with open_recording(found, self.mapping.profile, self._selection.namespace) as recording:
                yield from ((sample, recording.description) for sample in self._sampler.samples(recording))
        check_excludes(self._selection, [self._sampler.tally])

    def _compare(self, sample: Sample, description: str | None) -> Comparison:
        mapping, shape = self.mapping, self._policy.spec.noise_shape
        noise = self._random.standard_normal(shape, np.float32) if shape else None
        chunk = self._policy.predict(sample.snapshot.observation(sample.instruction), noise=noise)
        try:
            chunk.check_finite()
        except FlowerError as error:
            raise FlowerError(f"{sample.episode}: {error}") from None
        predicted = mapping.to_robot(chunk.actions)[: len(sample.rows)]
        deltas = {name: mapping.channels.index(name) for name in TWIST if name in mapping.channels}
        if deltas and (effector := mapping.profile.end_effector):
            by_twist = any(TWIST[0] in output.channels for output in mapping.profile.outputs)
            shares = twist_shares(mapping.dimensions, mapping.step_ns / 1e9, effector) if by_twist else 1.0
            orientation = self._orientation(sample, description)
            for row in predicted:
                delta = np.array([row[deltas[name]] if name in deltas else 0.0 for name in TWIST])
                motion = base_frame_motion(delta * shares, mapping.dimensions, orientation, effector)
                row[list(deltas.values())] = motion[[TWIST.index(name) for name in deltas]]
                orientation = Rotation.from_rotvec(motion[3:]) * orientation
        for column, name in enumerate(mapping.channels):
            if mapping.dimensions[name].binary:
                gripper = mapping.profile.grippers[name]
                predicted[:, column] = [gripper.command(gripper.opening(value) > 0.5) for value in predicted[:, column]]
        measured = as_commands(mapping.profile, sample.positions)
        still = np.broadcast_to([measured.get(name, 0.0) for name in mapping.channels], predicted.shape)
        for name, full_turn in self._sampler.full_turns.items():
            if name in mapping.channels:
                column = mapping.channels.index(name)
                pairs = zip(predicted[:, column], sample.rows[:, column], strict=True)
                predicted[:, column] = [nearest_equivalent(*pair, full_turn) for pair in pairs]
        return Comparison(sample.episode, sample.snapshot.stamp_ns, predicted, sample.rows, still)

    def _orientation(self, sample: Sample, description: str | None) -> Rotation:
        if not any(map(needs_pose, self.mapping.dimensions.values())):
            return Rotation.identity()
        pose = sample.pose or RobotModel(self.mapping.profile, TWIST, description).tip_pose(sample.positions)
        if pose is None:
            raise FlowerError(
                f"This policy's deltas depend on the end effector's pose, which {sample.episode} lacks. "
                "Replay a bag with end_effector.pose_topic, or give the profile a tip_link."
            )
        return pose.orientation

    def _unit(self, name: str) -> str:
        profile = self.mapping.profile
        channel = profile.channels[name]
        if channel.kind is Kind.GRIPPER:
            gripper = profile.grippers[name]
            return f"{gripper.closed:g} closed, {gripper.open:g} open"
        return f"{describe_channel(profile, name, 0).unit} a step" if channel.kind is Kind.TWIST else str(channel.unit)
