"""What the published checkpoints do not state: image size, prompt, frequency, and what their numbers mean."""

from dataclasses import dataclass
from typing import Any

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.action_conventions import (
    BRIDGE,
    ONE_OPEN,
    Dimensions,
    end_effector,
    gripper,
    libero,
    libero_flip,
    unitless_end_effector,
)
from flower_vla_ros.models.flower.config import Variant
from flower_vla_ros.models.flower.text import prompt_template
from flower_vla_ros.models.tokens import PLACEHOLDER
from flower_vla_ros.policy import Dimension, Flip

DELTA = "Delta End-Effector"
CALVIN_FREQUENCY = 3.0
CALVIN_PROMPTS = {
    "default": prompt_template("Franka Panda", DELTA),
    "feature_focused": f"<od>{PLACEHOLDER}</od>"
    "<grounding>identify objects and spatial relationships for robotic manipulation</grounding>",
    "state_oriented": f"<od>{PLACEHOLDER}</od>"
    "<referring_expression_segmentation>locate objects and regions for manipulation"
    "</referring_expression_segmentation>",
}


def _arm(joints: int, prefix: str = "", first: int = 0, **sense: Any) -> Dimensions:
    angles = [
        Dimension(name=f"{prefix}joint{n + 1}", column=first + n, quantity="joint", unit="rad") for n in range(joints)
    ]
    return (*angles, gripper(first + joints, f"{prefix}gripper", **sense))


_ALOHA = (*_arm(6, "left_", **ONE_OPEN), *_arm(6, "right_", 7, **ONE_OPEN))
_BASE = (
    Dimension(name="base_linear", column=14, quantity="velocity", unit="m/s"),
    Dimension(name="base_angular", column=15, quantity="velocity", unit="rad/s"),
)
_COLUMNS = {"eef_delta": unitless_end_effector(), "joint_single": _arm(7), "bimanual_nav": _ALOHA + _BASE}


def gripper_columns(action_space: str) -> set[int]:
    return {dimension.column for dimension in _COLUMNS[action_space] if dimension.quantity == "gripper"}


def unknown_actions(action_space: str) -> Dimensions:
    """The action space's columns by name, without the meanings that it takes to drive a robot."""
    return tuple(Dimension(name=one.name, column=one.column, quantity="unknown") for one in _COLUMNS[action_space])


@dataclass(frozen=True)
class DataSet:
    action_space: str
    prompt: str
    frequency: float
    """What the authors' evaluation tells the frequency embedding."""
    rate_hz: float | None
    actions: Dimensions
    camera_flip: Flip | None = None


_PANDA_JOINTS = prompt_template("Franka Panda", "joint position")
_VIPERX = prompt_template("ViperX", "joint position", arms=2)
_PRET_LIBERO = DataSet(
    "eef_delta", prompt_template("Franka Panda", DELTA.lower()), 10, 20, libero(**ONE_OPEN), libero_flip(turned=True)
)

DATA_SETS = {
    "bridge_dataset": DataSet("eef_delta", prompt_template("WidowX", DELTA), 5, 5, BRIDGE),
    "fractal20220817_data": DataSet(
        "eef_delta", prompt_template("XARM", DELTA), 3, 3, unitless_end_effector(**ONE_OPEN)
    ),
    "eef_droid": DataSet("eef_delta", prompt_template("Franka", DELTA), 10, 15, unitless_end_effector(**ONE_OPEN)),
    "dobbe": DataSet("eef_delta", prompt_template("Hello Stretch", DELTA.lower()), 30, None, unitless_end_effector()),
    "libero_10": _PRET_LIBERO,
    "libero_goal": _PRET_LIBERO,
    # DROID's joint data was trained with the end-effector prompt.
    "droid": DataSet("joint_single", prompt_template("Franka", DELTA), 15, 15, _arm(7, open=0, closed=1, binary=True)),
    "kit_irl_real_kitchen_lang": DataSet("joint_single", _PANDA_JOINTS, 10, 10, _arm(7, **ONE_OPEN)),
    "robo_set": DataSet("joint_single", _PANDA_JOINTS, 5, 5, _arm(7)),
    "aloha_mobile": DataSet("bimanual_nav", _VIPERX, 50, 50, _ALOHA + _BASE),
    "aloha_play_dataset": DataSet("bimanual_nav", _VIPERX, 50, 50, _ALOHA),
}
"""The data sets that the pretraining code knows. Their percentiles are in percentiles.json."""


@dataclass(frozen=True)
class Preset:
    variant: Variant
    image_size: int
    rate_hz: float | None = None
    actions: Dimensions | None = None
    """None for the pret variant, whose `stats` decide."""
    camera_flip: Flip | None = None


_CALVIN = Preset(
    "calvin", 224, 30, end_effector(0.02, 0.05, "euler_xyz_difference", "target", open=1, closed=-1, binary=True)
)
_LIBERO = Preset("calvin", 112, 20, libero(open=-1, closed=1), libero_flip(turned=False))
PRESETS = {
    "mbreuss/flower_vla_pret": Preset("pret", 224),
    **{f"mbreuss/flower_calvin_{split}": _CALVIN for split in ("abc", "abcd", "d")},
    **{f"mbreuss/flower_libero_{suite}": _LIBERO for suite in ("spatial", "object", "goal", "10", "90")},
}
_SHORT_NAMES = {"pret": PRESETS["mbreuss/flower_vla_pret"], "calvin": _CALVIN, "libero": _LIBERO}


def find_preset(name: str) -> Preset:
    """Finds a preset by its hub id, with or without `mbreuss/flower_`, or by `pret`, `calvin` or `libero`."""
    short = name.lower().removeprefix("mbreuss/").removeprefix("flower_")
    if preset := _SHORT_NAMES.get(short) or PRESETS.get(f"mbreuss/flower_{short}"):
        return preset
    raise FlowerError(f"preset is {name!r}. Choose one of {', '.join([*_SHORT_NAMES, *PRESETS])}.")
