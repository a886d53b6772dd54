"""Converts a policy's end-effector deltas from its own convention to motion in the base frame."""

import math
from collections.abc import Mapping

import numpy as np
from scipy.spatial.transform import Rotation

from flower_vla_ros.policy import Dimension, Floats
from flower_vla_ros.robots.channels import TWIST
from flower_vla_ros.robots.schema import EndEffector

_X_AXIS_DOWN = Rotation.from_euler("y", math.pi / 2)
"""A WidowX's tip when its gripper points down. This is DEFAULT_ROTATION in Bridge's robot code."""
_Z_AXIS_DOWN = Rotation.from_euler("x", math.pi)
"""A Franka's."""


def base_frame_motion(
    delta: Floats, dimensions: Mapping[str, Dimension], orientation: Rotation, effector: EndEffector
) -> Floats:
    """One step's six values, in the checkpoint's convention, as a translation and rotation vector in the base frame."""
    translation, rotation = delta[:3], delta[3:]
    if any(dimensions[name].frame == "tool" for name in TWIST[:3] if name in dimensions):
        translation = orientation.apply(translation)
    turn = next((dimensions[name] for name in TWIST[3:] if name in dimensions), None)
    if turn and turn.rotation == "euler_xyz_difference":
        if turn.euler_zero == "pointing_down":
            orientation = orientation * _pointing_down(effector, orientation).inv()
        rotation = (Rotation.from_euler("xyz", orientation.as_euler("xyz") + rotation) * orientation.inv()).as_rotvec()
    elif turn:
        if turn.rotation == "euler_xyz":
            rotation = Rotation.from_euler("xyz", rotation).as_rotvec()
        if turn.frame == "tool":
            rotation = orientation.apply(rotation)
    return np.concatenate([translation, rotation])


def twist_shares(dimensions: Mapping[str, Dimension], step_s: float, effector: EndEffector) -> Floats:
    """How much of each of a step's six values a twist should cover.

    A delta that adds to the measured pose is a target that an arm only starts towards before the next one replaces
    it. A twist controller has no such lag of its own.
    """
    reached = -math.expm1(-step_s / effector.response_s) if effector.response_s else 1.0
    lagging = {name for name, dimension in dimensions.items() if dimension.adds_to == "measured"}
    return np.array([reached if name in lagging else 1.0 for name in TWIST])


def _pointing_down(effector: EndEffector, orientation: Rotation) -> Rotation:
    if effector.pointing_down:
        return Rotation.from_euler("xyz", effector.pointing_down)
    x_height, _, z_height = orientation.as_matrix()[2]
    return _Z_AXIS_DOWN if z_height < x_height else _X_AXIS_DOWN
