"""An arm's tool pose and its inverse, in the frame of `base_link`."""

from dataclasses import dataclass

import mujoco
import numpy as np

from flower_vla_ros.policy import Floats
from flower_vla_ros.sim.tasks import Robot

_DAMPING = 0.02**2 * np.eye(6)
_POSTURE_GAIN = 0.3


@dataclass(frozen=True)
class ToolPose:
    """The pose of the tool.

    It uses MuJoCo's quaternion functions, because SciPy's would take longer than the physics.
    """

    position: Floats
    quaternion: Floats
    """x, y, z, w, as in ROS."""

    def motion_to(self, goal: "ToolPose") -> Floats:
        """Translation and rotation vector, along the base's axes."""
        motion, turn = np.empty(6), np.empty(4)
        motion[:3] = goal.position - self.position
        mujoco.mju_mulQuat(turn, goal.quaternion[_WXYZ], self.quaternion[_WXYZ] * _CONJUGATE)
        mujoco.mju_quat2Vel(motion[3:], turn, 1.0)
        return motion

    def moved(self, motion: Floats) -> "ToolPose":
        """The inverse of `motion_to`."""
        turn, turned = np.array([1.0, 0, 0, 0]), np.empty(4)
        mujoco.mju_quatIntegrate(turn, motion[3:], 1.0)
        mujoco.mju_mulQuat(turned, turn, self.quaternion[_WXYZ])
        return ToolPose(self.position + motion[:3], turned[_XYZW])


_WXYZ, _XYZW, _CONJUGATE = np.array([3, 0, 1, 2]), np.array([1, 2, 3, 0]), np.array([1, -1, -1, -1])


class Kinematics:
    """The kinematics of the picking arm.

    MuJoCo does the arithmetic, because it is many times faster at it than NumPy.
    """

    def __init__(self, robot: Robot) -> None:
        arm = robot.arms[-1]
        self._model = mujoco.MjModel.from_xml_path(str(robot.urdf))
        self._data = mujoco.MjData(self._model)
        self._tool = self._model.body(arm.tool).id
        self._columns = np.array([self._model.joint(name).id for name in arm.joints])
        self._jacobian = np.zeros((6, self._model.nv))
        self._home = np.array(arm.home_rad)
        self._low, self._high = self._model.jnt_range[self._columns].T

    def pose(self, joints: Floats) -> ToolPose:
        self._data.qpos[self._columns] = joints
        mujoco.mj_kinematics(self._model, self._data)
        return ToolPose(self._data.xpos[self._tool].copy(), self._data.xquat[self._tool][_XYZW])

    def reach(self, joints: Floats, goal: ToolPose, iterations: int = 2) -> Floats:
        """Joint positions nearer `goal`, by damped least squares. A spare joint is drawn towards its home."""
        for _ in range(iterations):
            motion = self.pose(joints).motion_to(goal)
            mujoco.mj_comPos(self._model, self._data)
            mujoco.mj_jacBody(self._model, self._data, self._jacobian[:3], self._jacobian[3:], self._tool)
            jacobian = self._jacobian[:, self._columns]
            # In proportion to the motion, so that an arm that has arrived stands still.
            posture = min(_POSTURE_GAIN, 5 * float(np.abs(motion).max())) * (self._home - joints) * (len(joints) > 6)
            step = jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + _DAMPING, motion - jacobian @ posture)
            joints = np.minimum(np.maximum(joints + step + posture, self._low), self._high)
        return joints
