"""An end effector's pose, and the motion from one pose to another."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.channels import POSE, Values


@dataclass(frozen=True)
class Pose:
    position: Floats
    orientation: Rotation

    @classmethod
    def from_values(cls, values: Mapping[str, float]) -> "Pose":
        numbers = np.array([values[name] for name in POSE])
        if not (np.isfinite(numbers).all() and abs(np.linalg.norm(numbers[3:]) - 1) < 0.01):
            raise FlowerError(f"{numbers.tolist()} is not a position and a unit quaternion. Correct its publisher.")
        return cls(numbers[:3], Rotation.from_quat(numbers[3:]))

    def values(self) -> Values:
        return dict(zip(POSE, [*self.position.tolist(), *self.orientation.as_quat().tolist()], strict=True))

    def moved(self, motion: Floats) -> "Pose":
        """The pose after `motion`: a translation followed by a rotation vector, both in the base frame."""
        return Pose(self.position + motion[:3], Rotation.from_rotvec(motion[3:]) * self.orientation)

    def motion_to(self, other: "Pose") -> Floats:
        """The inverse of `moved`."""
        turn = (other.orientation * self.orientation.inv()).as_rotvec()
        return np.concatenate([other.position - self.position, turn])
