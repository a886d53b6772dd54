"""Notices when an arm that is commanded in joint space leaves the workspace, where its tip is only measured."""

import math

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.schema import Workspace


class WorkspaceMonitor:
    """A person may start outside the workspace, and may then move the tip inwards only."""

    def __init__(self, box: Workspace) -> None:
        self._box = box
        self._nearest_m = math.inf

    def problem(self, pose: Pose) -> StopCause | None:
        box = self._box
        outside_m = float(abs(pose.position - pose.position.clip(box.min, box.max)).max())
        self._nearest_m = min(self._nearest_m, outside_m)
        if outside_m <= self._nearest_m + box.tolerance:
            return None
        return StopCause(
            Code.LEFT_WORKSPACE,
            f"The end effector has moved out to {pose.position.round(3).tolist()}, more than "
            f"end_effector.workspace.tolerance ({box.tolerance:g} m) beyond the workspace, {list(box.min)} to "
            f"{list(box.max)}. Move it inside, or correct end_effector.workspace.",
        )
