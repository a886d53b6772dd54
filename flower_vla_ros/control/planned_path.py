"""Computes where the plan would take the end effectors if no limit applied."""

import numpy as np

from flower_vla_ros.control.limits.conventions import base_frame_motion
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.robots.channels import TWIST
from flower_vla_ros.robots.pose import Pose


def planned_path(supervisor: Supervisor) -> tuple[str, list[Pose]]:
    """A frame id, and a pose for each step and arm. A joint plan needs the URDF. The base's motion is left out."""
    mapping, model, effector = supervisor.mapping, supervisor.description.model, supervisor.profile.end_effector
    if not (mapping and model and supervisor.scheduler and supervisor.scheduler.plan):
        return "", []
    measured = supervisor.measured()
    actions = mapping.to_robot(supervisor.scheduler.plan.actions)
    rows = [dict(zip(mapping.channels, row, strict=True)) for row in actions]
    if effector and measured.pose and set(TWIST).intersection(mapping.channels):
        poses = [measured.pose]
        for row in rows:
            delta = np.array([row.get(name, 0.0) for name in TWIST])
            poses.append(poses[-1].moved(base_frame_motion(delta, mapping.dimensions, poses[-1].orientation, effector)))
        return effector.frame, poses[1:]
    frame = model.arms[0].base_link if model.arms else ""
    arms = [arm for arm in model.arms if arm.base_link == frame]
    return frame, [arm.pose(model.in_si(measured.commands | row)) for arm in arms for row in rows]
