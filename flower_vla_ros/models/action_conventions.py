"""What the actions of public data sets mean, whichever model learned them."""

from typing import Any

from flower_vla_ros.policy import Dimension, Flip, RotationForm

Dimensions = tuple[Dimension, ...]
EEF_NAMES = ("x", "y", "z", "rx", "ry", "rz")
ONE_OPEN: dict[str, Any] = {"open": 1, "closed": 0}
SPACE_BY_LENGTH = {7: "eef_delta", 8: "joint_single", 16: "bimanual_nav"}
"""The action space that a data set with so many numbers in an action is taken to have, if its statistics name none."""


def gripper(column: int, name: str = "gripper", **sense: Any) -> Dimension:
    return Dimension(name=name, column=column, quantity="gripper", **sense)


def end_effector(
    metres: float, radians: float, form: RotationForm, adds_to: Any, euler_zero: str | None = None, **sense: Any
) -> Dimensions:
    shift = {"quantity": "translation", "unit": "m", "scale": metres}
    turn = {"quantity": "rotation", "unit": "rad", "scale": radians, "rotation": form, "euler_zero": euler_zero}
    motion = [
        {"name": name, "column": column, "frame": "base", "adds_to": adds_to, **(shift if column < 3 else turn)}
        for column, name in enumerate(EEF_NAMES)
    ]
    return (*map(Dimension.model_validate, motion), gripper(6, **sense))


def unitless_end_effector(**sense: Any) -> Dimensions:
    motion = [
        Dimension(name=n, column=i, quantity="translation" if i < 3 else "rotation") for i, n in enumerate(EEF_NAMES)
    ]
    return (*motion, gripper(6, **sense))


def libero_flip(*, turned: bool) -> Flip:
    """What makes an upright frame look like LIBERO's, which OpenGL renders with the bottom row first.

    The converted data sets have those frames `turned` by 180 degrees, which leaves them upright but mirrored.
    """
    return "flip_horizontal" if turned else "flip_vertical"


def libero(**sense: Any) -> Dimensions:
    return end_effector(0.05, 0.5, "rotation_vector", "measured", binary=True, **sense)


# Bridge's actions are the motion that the arm made, so they add up to its path whatever a controller's lag.
BRIDGE = end_effector(1, 1, "euler_xyz_difference", "target", "pointing_down", binary=True, **ONE_OPEN)
