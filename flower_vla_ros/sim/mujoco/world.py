"""A task in MuJoCo, without ROS. The same layout and commands always give the same motion."""

from collections.abc import Callable
from dataclasses import dataclass

import mujoco
import numpy as np

from flower_vla_ros.policy import Floats, Image
from flower_vla_ros.robots.urdf import parse_joints
from flower_vla_ros.sim.mujoco.controllers import Drives
from flower_vla_ros.sim.mujoco.kinematics import Kinematics, ToolPose
from flower_vla_ros.sim.mujoco.model import BASE_JOINTS, SERVO_LAG_S, STEP_S, build_model
from flower_vla_ros.sim.mujoco.rendering import Renderer
from flower_vla_ros.sim.tasks import CUBE_RESTING_M, LIFTED_M, Layout, Task, draw_layout, episode_random

STEP_NS = round(STEP_S * 1e9)
CLOCK_START_NS = 10**9
"""The time at which a simulated clock starts. It is not 0, because a stamp of 0 means that there is none."""


@dataclass(frozen=True)
class State:
    """All that the expert knows. Any simulator can supply it."""

    joints: Floats
    """In the order of `Robot.joints`."""
    base: Floats
    """x, y and yaw of `base_link` in the world."""
    cube: Floats
    """The centre of the named cube in the world."""


class World:
    """Commands go to `drives`, and take effect in `step`."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._model = model = build_model(task)
        self._data = mujoco.MjData(model)
        robot, arm = task.robot, task.robot.arms[-1]
        self._kinematics = Kinematics(robot)
        ids = [model.joint(name).id for name in robot.joints]
        self._joints, self._joint_speeds = model.jnt_qposadr[ids], model.jnt_dofadr[ids]
        self._base = [model.joint(name).qposadr[0] for name in BASE_JOINTS if robot.mobile]
        self._fingers = {model.body(f"{arm.prefix}{side}_finger").id for side in ("left", "right")}
        described = parse_joints(robot.description, robot.urdf)
        speed = np.array([described[name].velocity for name in robot.joints])
        low, high = model.jnt_range[ids].T
        self.drives = Drives(robot, low, high, speed)
        self._renderers: dict[tuple[int, int, bool], Renderer] = {}
        self.time_ns = 0
        """The simulated time. A reset does not set it back."""
        self.reset(draw_layout(task, episode_random(0, 0)))

    def reset(self, layout: Layout) -> None:
        self.layout = layout
        model = self._model
        mujoco.mj_resetData(model, self._data)
        for colour, (x, y, yaw) in layout.cubes.items():
            self._data.joint(colour).qpos = x, y, CUBE_RESTING_M, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
        self._cube, self._cube_geom = model.body(layout.target).id, model.geom(layout.target).id
        self.place(np.array(layout.joints), np.array(layout.base))

    def place(self, joints: Floats, base: Floats) -> None:
        """Put the robot somewhere at once, at rest."""
        data = self._data
        data.qpos[self._joints] = joints
        data.qpos[self._base] = base[: len(self._base)]
        for arm in self.task.robot.arms:
            data.joint(f"{arm.gripper}_mirror").qpos = data.joint(arm.gripper).qpos
        data.qvel[:] = 0
        self.drives.hold(joints, base)
        self._targets = self._servo_targets()
        mujoco.mj_forward(self._model, data)

    def step(self, count: int = 1) -> None:
        """Advance by `count` steps of `STEP_NS`."""
        model, data = self._model, self._data
        for _ in range(count):
            self.drives.step()
            last, self._targets = self._targets, self._servo_targets()
            data.ctrl = last + (self._targets - last) * (SERVO_LAG_S / STEP_S)
            mujoco.mj_step(model, data)
        # A step leaves the bodies' poses as they were before it.
        mujoco.mj_kinematics(model, data)
        self.time_ns += count * STEP_NS

    @property
    def joint_positions(self) -> Floats:
        return self._data.qpos[self._joints]

    @property
    def joint_velocities(self) -> Floats:
        return self._data.qvel[self._joint_speeds]

    @property
    def tool_pose(self) -> ToolPose:
        """The pose of the picking arm's tool, in the frame of `base_link`."""
        return self._kinematics.pose(self.joint_positions[self.task.robot.picking])

    @property
    def tool_in_world(self) -> Floats:
        return self._data.body(self.task.robot.arms[-1].tool).xpos.copy()

    @property
    def state(self) -> State:
        base = self._data.qpos[self._base] if self._base else np.zeros(3)
        return State(self.joint_positions, base, self._data.xpos[self._cube].copy())

    @property
    def success(self) -> bool:
        """Whether the named cube is lifted, and touches both fingers."""
        if self._data.xpos[self._cube, 2] < CUBE_RESTING_M + LIFTED_M:
            return False
        pairs = self._model.geom_bodyid[self._data.contact.geom]
        return self._fingers <= set(pairs[(pairs == self._cube).any(axis=1)].ravel().tolist())

    @property
    def touching(self) -> bool:
        """Whether a finger of the picking arm touches anything."""
        return not self._fingers.isdisjoint(self._model.geom_bodyid[self._data.contact.geom].ravel().tolist())

    def photograph(self, camera: str, width: int, height: int) -> Callable[[], Image]:
        """Captures the present view of `primary`, `wrist` or `overview`.

        It is rendered only if the result is called.
        """
        layout, positions = self.layout, self._data.qpos.copy()
        return lambda: self._renderer(camera, width, height).render(layout, positions, camera)

    def render(self, camera: str, width: int, height: int) -> Image:
        return self.photograph(camera, width, height)()

    def render_with_mask(self, camera: str, width: int, height: int) -> tuple[Image, Image]:
        """Returns the image and a mask, [height, width], that is 255 where the named cube is visible."""
        return self.render(camera, width, height), self._renderer(camera, width, height).mask(self._cube_geom)

    def _renderer(self, camera: str, width: int, height: int) -> Renderer:
        key = width, height, camera == "overview"
        if key not in self._renderers:
            self._renderers[key] = Renderer(self._model, width, height, fine=key[2])
        return self._renderers[key]

    def _servo_targets(self) -> Floats:
        return np.concatenate([self.drives.joints, self.drives.base[: len(self._base)]])
