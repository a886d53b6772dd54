"""Turns a recording's episodes into observations with their actions, and accounts for all that is left out."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from flower_vla_ros.control.sensor_buffer import SensorBuffer, Snapshot
from flower_vla_ros.data.episodes import Episode, Recording, Span
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.action_map import ActionMap, as_commands
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.robot_model import described_joints, full_turns

_LEAD_IN_STEPS = 2
"""Idle steps that are kept before the first motion, so that the policy learns to start from rest."""
_RUN_OUT_NS = 500_000_000
"""Idle time that is kept after the last motion, so that the policy learns to hold still."""
_DUE_STEPS = 0.75
"""A frame becomes the next sample if it is this many steps after the last. Less than 1 allows for a camera's jitter."""
_ROUNDING_NS = 1000


@dataclass
class Tally:
    """What was kept, and what was dropped and why."""

    episodes: int = 0
    samples: int = 0
    kept_s: float = 0.0
    dropped_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    dropped_episodes: dict[str, str] = field(default_factory=dict)
    """The reason, by the episode's name."""
    commanded: set[str] = field(default_factory=set)
    used_excludes: set[str] = field(default_factory=set)

    def reasons(self) -> str:
        counts = Counter(self.dropped_episodes.values()).most_common(5)
        return "; ".join(f"{count} episode(s): {reason}" for reason, count in counts) or "there are no episodes"


@dataclass(frozen=True)
class Sample:
    episode: str
    instruction: str
    snapshot: Snapshot
    rows: Floats
    """[steps, channels], as `ActionMap.to_robot` gives them. Near a boundary there are fewer steps than in a chunk."""
    positions: Values
    pose: Pose | None


def episode_names(path: Path, number: int) -> list[str]:
    """The episode's name, then the other ways to write it or its recording."""
    places = (str(path), path.resolve().name, str(path.resolve()))
    return [*(f"{place}:{number}" for place in places), *places, *(f"{place}/" for place in places)]


def check_excludes(selection: Selection, tallies: Iterable[Tally]) -> None:
    if unused := sorted(set(selection.exclude).difference(*(tally.used_excludes for tally in tallies))):
        raise FlowerError(
            f"--exclude names {unused}, which is no recording or episode here. Write a recording's name, or NAME:N "
            "for its episode N, counted from 0."
        )


class Sampler:
    """Reads recordings of one robot for one policy."""

    def __init__(self, mapping: ActionMap, selection: Selection) -> None:
        self.mapping, self._selection = mapping, selection
        self.tally = Tally()
        self._sensor_problem = ""
        self._doubted_ns: list[int] = []
        """The moments of this episode at which the measurements began to disagree."""
        self._doubt_lasted_ns = 0
        self.full_turns: dict[str, float] = {}
        """One revolution of each continuous joint of the current recording."""

    def samples(self, recording: Recording) -> Iterator[Sample]:
        tally = self.tally
        self._check_commands(recording)
        profile = self.mapping.profile
        self.full_turns = full_turns(profile, described_joints(profile, recording.description))
        tally.dropped_s["outside the markers"] += recording.unmarked_s
        for number in recording.numbers:
            names = episode_names(recording.path, number)
            if excludes := set(self._selection.exclude).intersection(names):
                tally.used_excludes |= excludes
                tally.dropped_episodes[names[0]] = "excluded"
            else:
                yield from self._episode_samples(recording, recording.episode(number), names[0])

    def check_complete(self, source: object) -> None:
        """Refuses data without samples, or without commands for some channel. Call it after the last recording."""
        if not self.tally.samples:
            raise FlowerError(f"Nothing in {source} can be used. {self.tally.reasons().rstrip('.')}.")
        if silent := [name for name in self.mapping.channels if name not in self.tally.commanded]:
            raise FlowerError(
                f"Nothing in {source} commands {silent}. Record the node's flower_vla/commands topic (for a LeRobot "
                f"data set, add them to data_set.actions), or write null for them in actions."
                f"{self.mapping.spec.action_space} of the profile."
            )

    def _check_commands(self, recording: Recording) -> None:
        mapping = self.mapping
        moving = set(mapping.channels).difference(mapping.profile.grippers) or set(mapping.channels)
        if recording.channels.difference(mapping.profile.grippers) and not moving & recording.channels:
            raise FlowerError(
                f"{recording.path} commands {sorted(recording.channels)}, but {mapping.spec.action_space} needs "
                f"{list(mapping.channels)}. Choose the action space that it was recorded in."
            )
        self.tally.commanded |= recording.channels

    def _episode_samples(self, recording: Recording, episode: Episode, name: str) -> Iterator[Sample]:
        tally, dropped_ns = self.tally, Counter[str]()
        settle_ns = self.mapping.profile.safety.settle_s * 1e9
        spans = [usable for span in episode.spans for usable in self._usable(episode, span, dropped_ns)]
        before, self._sensor_problem = tally.samples, "no camera or joint state arrived"
        for sample in self._delayed(self._sampled(recording, episode, name, spans, dropped_ns) if spans else ()):
            # It is not known which side of a jump is true, so what came just before it is left out too.
            if not any(0 <= at_ns - sample.snapshot.stamp_ns <= settle_ns for at_ns in self._doubted_ns):
                tally.samples += 1
                yield sample
        if tally.samples > before:
            tally.episodes += 1
        else:
            tally.dropped_episodes[name] = self._sensor_problem if spans else dropped_ns.most_common()[0][0]
        for reason, duration_ns in dropped_ns.items():
            tally.dropped_s[reason] += duration_ns / 1e9

    def _usable(self, episode: Episode, span: Span, dropped_ns: Counter[str]) -> Iterator[tuple[Span, int]]:
        """Yields the parts of `span` in which samples may begin, each with the time up to which their actions may
        reach."""
        selection, step_ns = self._selection, self.mapping.step_ns
        instruction = (selection.instruction or span.instruction).strip()
        faults = {
            "discarded": episode.discarded,
            "driven by a policy": span.by_policy and not selection.include_policy,
            "no instruction (give --instruction)": not instruction,
        }
        if reason := next((reason for reason, found in faults.items() if found), None):
            dropped_ns[reason] += span.end_ns - span.start_ns
            return
        silent_ns = span.end_ns - span.start_ns
        runs = episode.commands.between(span.start_ns, span.end_ns).runs(round(selection.max_gap_s * 1e9), step_ns)
        for start_ns, limit_ns in runs:
            first_ns = start_ns
            last_ns = limit_ns = min(limit_ns, span.end_ns)
            silent_ns -= limit_ns - start_ns
            if selection.trim_idle:
                motion = episode.commands.motion(self.mapping.profile, start_ns, limit_ns)
                first_ns = max(motion[0] - _LEAD_IN_STEPS * step_ns, start_ns) if motion else limit_ns
                last_ns = min(motion[1] + _RUN_OUT_NS, limit_ns) if motion else limit_ns
                dropped_ns["idle"] += limit_ns - start_ns - (last_ns - first_ns)
            if first_ns < last_ns:
                yield Span(first_ns, last_ns, instruction), limit_ns
        dropped_ns["no commands"] += max(silent_ns, 0)

    def _sampled(
        self, recording: Recording, episode: Episode, name: str, spans: list[tuple[Span, int]], dropped_ns: Counter[str]
    ) -> Iterator[Sample]:
        mapping, step_ns = self.mapping, self.mapping.step_ns
        waiting, due_ns, covered_ns, kept_ns = deque(spans), 0, 0, 0
        max_age_ns = round(mapping.profile.safety.max_input_age_s * 1e9)
        for inputs in self._complete_inputs(recording, episode):
            stamp_ns = inputs.newest_stamp_ns()
            while waiting and waiting[0][0].end_ns <= stamp_ns:
                waiting.popleft()
            if not waiting:
                break
            span, limit_ns = waiting[0]
            if stamp_ns < max(span.start_ns, due_ns):
                continue
            due_ns = stamp_ns + round(_DUE_STEPS * step_ns)
            # A sample stands for the time since the last one too, unless the inputs were stale in between.
            since_ns = covered_ns if stamp_ns - covered_ns < max_age_ns - step_ns else stamp_ns
            covered_ns = min(stamp_ns + step_ns, span.end_ns)
            kept_ns += covered_ns - max(min(since_ns, covered_ns), span.start_ns)
            if steps := min((limit_ns - stamp_ns + _ROUNDING_NS) // step_ns, mapping.spec.chunk_length):
                positions = inputs.positions()
                rows = episode.commands.rows(mapping, stamp_ns, steps, as_commands(mapping.profile, positions))
                for column, channel in enumerate(mapping.channels):
                    if full_turn := self.full_turns.get(channel):
                        # The labels go on from the state that the policy sees, without a jump of a full turn.
                        state = inputs.joints[channel].nearest(stamp_ns)
                        rows[:, column] = np.unwrap([state, *rows[:, column]], period=full_turn)[1:]
                pose = inputs.pose.nearest(stamp_ns) if inputs.pose.values else None
                yield Sample(name, span.instruction, inputs.snapshot(), rows, positions, pose)
        self.tally.kept_s += kept_ns / 1e9
        lost_ns = sum(span.end_ns - span.start_ns for span, _ in spans) - kept_ns
        if doubted_ns := max(min(self._doubt_lasted_ns, lost_ns), 0):
            dropped_ns["measurements that jump or disagree"] += doubted_ns
        dropped_ns["cameras or joint states missing"] += lost_ns - doubted_ns

    def _complete_inputs(self, recording: Recording, episode: Episode) -> Iterator[SensorBuffer]:
        """Replays the sensors into the node's own buffer, and yields it whenever it holds a new and fresh
        observation."""
        profile = self.mapping.profile
        inputs = SensorBuffer(profile, self.mapping)
        max_age_ns = profile.safety.max_input_age_s * 1e9
        inputs.describe_joints(self.full_turns, {})
        seen_ns = previous_ns = 0
        doubted, arrived_ns, self._doubted_ns, self._doubt_lasted_ns = None, 0, [], 0
        for now_ns, arrivals in groupby(recording.arrivals(episode, self.mapping), itemgetter(0)):
            if seen_ns and now_ns - seen_ns > max_age_ns:
                # No history of frames may reach back across a gap.
                inputs.clear(keep_monitors=True)
                seen_ns = 0
            for _, add in arrivals:
                add(inputs)
            was_doubted, doubted = doubted, inputs.disagreement(now_ns)
            self._doubt_lasted_ns += now_ns - arrived_ns if was_doubted else 0
            arrived_ns = now_ns
            self._doubted_ns += [now_ns] if doubted and not was_doubted else []
            if not all(camera.stamps for camera in inputs.cameras.values()):
                self._sensor_problem = problem.message if (problem := inputs.problem(now_ns)) else ""
            elif (stamp_ns := inputs.newest_stamp_ns()) > previous_ns:
                if problem := doubted or inputs.problem(now_ns):
                    self._sensor_problem = problem.message
                elif stamp_ns < episode.start_ns:
                    inputs.clear()
                else:
                    seen_ns = previous_ns = stamp_ns
                    self._sensor_problem = "too short"
                    yield inputs

    def _delayed(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Reads ahead by as long as an input may be late, so that the masks of a sample's frames have arrived."""
        held: deque[Sample] = deque()
        delay_ns = self.mapping.profile.safety.max_input_age_s * 1e9
        for sample in samples:
            held.append(sample)
            while sample.snapshot.stamp_ns - held[0].snapshot.stamp_ns > delay_ns:
                yield held.popleft()
        yield from held
