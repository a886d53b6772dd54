"""The scripted expert as a `Policy`. It reads the simulator's state, and ignores cameras and instruction."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from flower_vla_ros.policy import ActionChunk, Policy, PolicyRequest, PolicySpec
from flower_vla_ros.robots.action_map import ActionMap, describe_actions
from flower_vla_ros.robots.channels import Kind
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.demos.expert import PERIOD_S, RATE_HZ, Expert
from flower_vla_ros.sim.mujoco.world import State
from flower_vla_ros.sim.tasks import Task, choose_action_space


class ExpertPolicy(Policy):
    def __init__(self, task: Task, observe: Callable[[], State], action_space: str | None = None) -> None:
        """`observe` gives the simulator's present state."""
        profile, space = load_profile(task.robot.profile), choose_action_space(task, action_space)
        self._spec = PolicySpec(
            action_space=space,
            actions=describe_actions(profile, space),
            cameras=tuple(profile.cameras),
            image_size=64,
            rate_hz=RATE_HZ,
            chunk_length=8,
            play_steps=4,
            robot=profile.name,
        )
        self._mapping, self._expert, self._observe = ActionMap(profile, self._spec), Expert(task), observe
        twists = profile.names_of(Kind.TWIST)
        self._per_step = np.array([PERIOD_S if name in twists else 1.0 for name in self._mapping.channels])

    @property
    def spec(self) -> PolicySpec:
        return self._spec

    def infer(self, requests: Sequence[PolicyRequest]) -> list[ActionChunk]:
        moves = islice(self._expert.rehearse(self._observe()), self._spec.chunk_length)
        commands = [self._expert.channels(move) for _, move in moves]
        rows = np.array([[command[name] for name in self._mapping.channels] for command in commands]) * self._per_step
        actions = self._mapping.from_robot(rows).astype(np.float32)
        return [ActionChunk(actions, self._spec.action_names) for _ in requests]
