"""LIBERO's suites, and how the authors of each model family evaluate on them. Nothing here needs LIBERO itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.rollout import EvalSettings
from flower_vla_ros.policy import Floats, PolicySpec

SUITES = {"libero_spatial": 10, "libero_object": 10, "libero_goal": 10, "libero_10": 10, "libero_90": 90}
"""The number of tasks in each suite."""
INITIAL_STATES = 50
RATE_HZ = 20
CAMERAS = {"primary": "agentview", "wrist": "robot0_eye_in_hand"}
_CONTROLLER_INPUTS = [("m", 0.05, None)] * 3 + [("rad", 0.5, "rotation_vector")] * 3
_FIXED_CONDITIONS = ("via", "mode", "delay_ms", "wrong_instruction")


@dataclass(frozen=True)
class Protocol:
    image_size: int
    settling_steps: int
    settling_gripper: float
    step_limits: Mapping[str, int]
    binary_gripper: bool
    """The policy says 1 for open and 0 for closed. The simulator takes -1 for open and 1 for closed."""
    turns_images: bool = False

    def command(self, action: Floats) -> Floats:
        return np.append(action[:6], np.sign(1 - 2 * action[6])) if self.binary_gripper else action


FLOWER = Protocol(224, 5, 0, dict.fromkeys(SUITES, 520), binary_gripper=False)
OPENVLA = Protocol(256, 10, -1, dict(zip(SUITES, (220, 280, 300, 520, 400), strict=True)), binary_gripper=True)
"""Its presets turn the images by 180° themselves."""
FLOWER_PRET = replace(OPENVLA, turns_images=True)
"""The pretraining code learns from OpenVLA's copy of the demonstrations."""


def protocol_for(spec: PolicySpec) -> Protocol:
    """Chooses the protocol from the policy's spec, which also works for a policy on a server."""
    meanings, gripper = [(one.unit, one.scale, one.rotation) for one in spec.actions[:-1]], spec.actions[-1]
    if meanings != _CONTROLLER_INPUTS or spec.rate_hz != RATE_HZ:
        raise FlowerError(
            "This checkpoint does not declare LIBERO's actions (1.0 is 0.05 m or 0.5 rad, at 20 Hz). If it was "
            "trained on LIBERO, add --preset libero, or for FLOWER's pret variant --stats libero_10 or libero_goal."
        )
    if spec.state or not set(spec.cameras) <= set(CAMERAS):
        raise FlowerError(
            f"This checkpoint reads the cameras {list(spec.cameras)} and {len(spec.state)} state values. "
            f"The LIBERO protocols give {list(CAMERAS)} and no state. Evaluate a checkpoint that needs no more."
        )
    if (gripper.open, gripper.closed) == (-1, 1):
        return FLOWER
    if (gripper.open, gripper.closed) == (1, 0):
        return FLOWER_PRET if spec.noise_shape else OPENVLA
    raise FlowerError(
        f"This checkpoint's gripper is open at {gripper.open} and closed at {gripper.closed}, as in no LIBERO "
        "protocol. Give the --preset that it was trained like."
    )


def suite_of(task: str) -> str | None:
    suite = task.partition("-")[0]
    return suite if suite in SUITES else None


def libero_tasks(name: str, episodes: int, conditions: EvalSettings) -> list[str]:
    """All tasks for a suite's name, or the one that a name such as libero_10-3 means."""
    suite, separator, number = name.partition("-")
    if suite not in SUITES:
        raise FlowerError(
            f"There is no LIBERO suite {suite!r}. Choose from {', '.join(SUITES)}, "
            "and evaluate other tasks in a separate run."
        )
    numbers = [f"{index:0{len(str(SUITES[suite] - 1))}}" for index in range(SUITES[suite])]
    if separator and not (numbers := [one for one in numbers if number and one.zfill(3) == number.zfill(3)]):
        raise FlowerError(f"There is no task {name!r}. Choose from {suite}-0 to {suite}-{SUITES[suite] - 1}.")
    if episodes > INITIAL_STATES:
        raise FlowerError(f"--episodes is {episodes}, but a LIBERO task has {INITIAL_STATES} initial states. Lower it.")
    if conditions.checkpoint in ("demo", "expert"):
        raise FlowerError(
            f"{conditions.checkpoint} knows only the bundled simulator. Give --checkpoint mbreuss/flower_{suite}."
        )
    for key in _FIXED_CONDITIONS:
        if getattr(conditions, key) != EvalSettings.model_fields[key].default:
            raise FlowerError(
                f"LIBERO runs by the authors' protocol, in which each action goes straight to the simulator. "
                f"Drop --{key.replace('_', '-')}."
            )
    return [f"{suite}-{one}" for one in numbers]
