"""Decides when to ask for a chunk, and how the answer joins the plan."""

import math
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.control.parameters import Mode, Schedule
from flower_vla_ros.control.plan import Plan
from flower_vla_ros.control.sensor_buffer import Snapshot
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import ActionChunk, Floats, Policy
from flower_vla_ros.robots.action_map import ActionMap

_LATE_CHUNKS_TO_STOP = 3
_SLOW_CHUNKS_TO_SYNC = 2


@dataclass(frozen=True, eq=False)
class Request:
    """All that one prediction needs, so that it can run on another thread."""

    snapshot: Snapshot
    instruction: str
    noise: Floats | None
    prefix: Floats | None
    delay_steps: int
    at_rest: bool
    """Whether the robot had no plan to play. If so, the answer is played from its first row, however late it is."""

    def run(self, policy: Policy, decoders: Executor | None = None) -> ActionChunk:
        observation = self.snapshot.observation(self.instruction, decoders)
        return policy.predict(observation, noise=self.noise, prefix=self.prefix, delay_steps=self.delay_steps)


class Scheduler:
    def __init__(self, mapping: ActionMap, schedule: Schedule) -> None:
        self._spec, self._step_ns, self._schedule = mapping.spec, mapping.step_ns, schedule
        self._mapping = mapping
        if schedule.mode == "rtc" and not self._spec.continues_prefix:
            raise FlowerError("mode is rtc, but this policy can't continue a chunk. Use mode:=auto.")
        if schedule.replan_steps > self._spec.chunk_length:
            raise FlowerError(
                f"replan_steps is {schedule.replan_steps}, but chunks have {self._spec.chunk_length}. Lower it."
            )
        self._chunk_ns = self._spec.chunk_length * self._step_ns
        self._delays_ns: deque[int] = deque(maxlen=8)
        self._slow_in_a_row = _SLOW_CHUNKS_TO_SYNC
        self._late_in_a_row = self._late_ns = 0
        self.late_chunks = 0
        self.plan: Plan | None = None
        self._asked_ns = -1
        self.reseed()

    @property
    def mode(self) -> Mode:
        """The mode in use. `auto` overlaps chunks only while predictions are fast enough for that."""
        if self._spec.chunk_length == 1:
            return "sync"
        if self._schedule.mode != "auto":
            return self._schedule.mode
        if self._slow_in_a_row >= _SLOW_CHUNKS_TO_SYNC:
            return "sync"
        return "rtc" if self._spec.continues_prefix else "async"

    def reseed(self) -> None:
        self._random = np.random.default_rng(self._schedule.seed if self._schedule.seed >= 0 else None)

    def discard(self) -> None:
        self.plan, self._asked_ns, self._late_in_a_row = None, -1, 0

    def is_due(self, stamp_ns: int) -> bool:
        """Whether to predict from the observation with this stamp. Each is used once, which keeps the delay short."""
        if stamp_ns <= self._asked_ns:
            return False
        if self.plan is None:
            return True
        if self.mode == "sync":
            return stamp_ns >= self.plan.end_ns
        usual = 1 if self.mode == "average" else max(min(self._spec.play_steps, self._spec.chunk_length // 2), 1)
        return stamp_ns >= self.plan.start_ns + (self._schedule.replan_steps or usual) * self._step_ns

    def request(self, snapshot: Snapshot, instruction: str) -> Request:
        self._asked_ns = snapshot.stamp_ns
        shape = self._spec.noise_shape
        noise = self._random.standard_normal(shape, np.float32) if shape else None
        at_rest = self.plan is None or snapshot.stamp_ns >= self.plan.end_ns
        if self.plan and self.mode == "rtc" and len(prefix := self.plan.rest(snapshot.stamp_ns)[0]):
            delay_steps = min(math.ceil(max(self._delays_ns, default=0) / self._step_ns), len(prefix))
            return Request(snapshot, instruction, noise, prefix, delay_steps, at_rest)
        return Request(snapshot, instruction, noise, None, 0, at_rest)

    def fault_in(self, result: ActionChunk | BaseException) -> StopCause | None:
        """Why a prediction's result can't be played, if it can't."""
        if isinstance(result, BaseException):
            kind = "" if isinstance(result, FlowerError) else f"{type(result).__name__}: "
            return StopCause(Code.INFERENCE_FAILED, f"Inference failed: {kind}{result}")
        wanted = (self._spec.chunk_length, len(self._spec.actions))
        if result.actions.shape != wanted:
            message = f"The policy returned actions of shape {result.actions.shape}, not {wanted}. Check its spec."
            return StopCause(Code.INFERENCE_FAILED, message)
        try:
            result.check_finite()
        except FlowerError as error:
            return StopCause(Code.INFERENCE_FAILED, str(error))
        return None

    def adopt(
        self, request: Request, actions: Floats, now_ns: int, played_ns: int, full_turns: Mapping[str, float]
    ) -> Plan | None:
        """The new plan, or None if the chunk came too late. Commands up to `played_ns` have been sent."""
        stamp_ns = request.snapshot.stamp_ns
        delay_ns = max(now_ns - stamp_ns, 0)
        # A chunk that is merely slow may be a hiccup. One that is too late to play has already made the robot wait.
        slowness = _SLOW_CHUNKS_TO_SYNC if delay_ns >= self._chunk_ns else 1
        self._slow_in_a_row = self._slow_in_a_row + slowness if delay_ns > self._chunk_ns / 2 else 0
        steps, votes = len(actions), np.ones(len(actions))
        if self.mode == "sync" and request.at_rest:
            steps = min(self._schedule.replan_steps or self._spec.play_steps, steps)
        elif delay_ns >= self._chunk_ns:
            self.late_chunks += 1
            self._late_in_a_row += 1
            self._late_ns = delay_ns
            return None
        else:
            self._delays_ns.append(delay_ns)
        self._late_in_a_row = 0
        if self.plan and self.mode == "average":
            rest, weights = self.plan.rest(stamp_ns)
            votes[: len(rest)] += weights
            actions = self._mapping.unwrapped(actions.astype(np.float64), full_turns, rest[0] if len(rest) else None)
            actions[: len(rest)] += (rest - actions[: len(rest)]) * (weights / (weights + 1))[:, None]
        elif request.prefix is not None:
            # The sampler reproduces the rows that were played meanwhile only roughly, so they are kept as they were.
            actions = np.concatenate([request.prefix[: request.delay_steps], actions[request.delay_steps :]])
        start_ns = max(now_ns, played_ns) if request.at_rest else stamp_ns
        self.plan = Plan(start_ns, self._step_ns, self._mapping.unwrapped(actions, full_turns), steps, votes)
        return self.plan

    @property
    def too_slow(self) -> StopCause | None:
        if self._late_in_a_row < _LATE_CHUNKS_TO_STOP:
            return None
        return StopCause(
            Code.INFERENCE_TOO_SLOW,
            f"{self._late_in_a_row} chunks in a row came too late: the last after {self._late_ns / 1e9:.2f} s, and a "
            f"chunk lasts {self._chunk_ns / 1e9:.2f} s. Use mode:=sync, or a faster device.",
        )
