"""Chooses the simulator, the policy and the route for each task of an evaluation."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from flower_vla_ros.control.parameters import LOCKSTEP_DEADLINE_S
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.environment import MujocoEnvironment
from flower_vla_ros.evaluation.libero.protocols import libero_tasks, suite_of
from flower_vla_ros.evaluation.rollout import DirectRunner, EvalSettings, Runner
from flower_vla_ros.loading import is_remote, load_policy
from flower_vla_ros.policy import Policy
from flower_vla_ros.sim.demos.expert_policy import ExpertPolicy
from flower_vla_ros.sim.tasks import choose_action_space, find_task


def expand_tasks(names: Sequence[str], episodes: int, conditions: EvalSettings) -> list[str]:
    """Lists each task once, and replaces a suite by its tasks. Refuses what can't be run before anything is loaded."""
    if any(name.startswith("libero") for name in names):
        return list(dict.fromkeys(task for name in names for task in libero_tasks(name, episodes, conditions)))
    for name in names:
        choose_action_space(find_task(name), conditions.action_space)
    if conditions.checkpoint == "expert" and (conditions.wrong_instruction or conditions.blank_cameras):
        raise FlowerError(
            "The expert reads the simulator's state, so a wrong instruction or blank cameras would test nothing. "
            "Drop that option, or give a checkpoint."
        )
    return list(dict.fromkeys(names))


class Runners:
    """Keeps the last task's simulator, and the last policy, which serves a whole suite."""

    def __init__(self, conditions: EvalSettings) -> None:
        self._conditions = conditions
        self._last: tuple[str, Runner] | None = None
        given = conditions.load_options()
        given |= {"deadline_s": LOCKSTEP_DEADLINE_S} if is_remote(conditions.checkpoint) else {}

        def load(**choice: Any) -> Policy:
            return load_policy(conditions.checkpoint, **given | choice)

        self._load = lru_cache(maxsize=1)(load)

    def open(self, task: str) -> Runner:
        if not self._last or self._last[0] != task:
            self._last = task, self._in_libero(task) if suite_of(task) else self._in_mujoco(task)
        return self._last[1]

    def _in_libero(self, task: str) -> Runner:
        from flower_vla_ros.evaluation.libero.runner import LiberoRunner

        return LiberoRunner(task, lambda: self._load(action_space=self._conditions.action_space), self._conditions)

    def _in_mujoco(self, name: str) -> Runner:
        task, conditions = find_task(name), self._conditions
        environment, space = MujocoEnvironment(task), choose_action_space(task, conditions.action_space)
        policy: Policy
        if conditions.checkpoint == "expert":
            policy = ExpertPolicy(task, lambda: environment.world.state, space)
        else:
            # A checkpoint for the arm may serve only the second of its spaces, so it is left to say which.
            known = conditions.checkpoint == "demo" or len(task.robot.action_spaces) == 1
            policy = self._load(action_space=space if known else conditions.action_space, robot=task.robot.profile)
        if conditions.via == "ros":
            from flower_vla_ros.evaluation.rollout_ros import RosRunner

            return RosRunner(name, environment, policy, conditions)
        return DirectRunner(name, environment, policy, conditions)
