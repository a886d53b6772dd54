"""Where the plan would take the grippers, before any limit."""

import numpy as np

from flower_vla_ros.control.limits.cartesian import base_frame_motion
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.robots.channels import TWIST
from flower_vla_ros.robots.pose import Pose


def planned_path(controller: Supervisor) -> tuple[str, list[Pose]]:
    """A frame, and a pose in it for each step and arm. A joint plan needs the URDF. The base's motion is left out."""
    mapping, body, effector = controller.mapping, controller.body, controller.profile.end_effector
    if not (mapping and body and controller.scheduler and controller.scheduler.plan):
        return "", []
    measured = controller.measured()
    actions = mapping.to_robot(controller.scheduler.plan.actions)
    rows = [dict(zip(mapping.channels, row, strict=True)) for row in actions]
    if effector and measured.pose and set(TWIST).intersection(mapping.channels):
        poses = [measured.pose]
        for row in rows:
            delta = np.array([row.get(name, 0.0) for name in TWIST])
            poses.append(poses[-1].moved(base_frame_motion(delta, mapping.dimensions, poses[-1].orientation)))
        return effector.frame, poses[1:]
    frame = body.arms[0].base_link if body.arms else ""
    arms = [arm for arm in body.arms if arm.base_link == frame]
    return frame, [arm.pose(body.in_si(measured.commands | row)) for arm in arms for row in rows]
