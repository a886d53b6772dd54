"""The interface that an evaluation needs from a simulator, and its implementation for MuJoCo."""

from dataclasses import dataclass
from typing import Protocol

from scipy.spatial.transform import Rotation

from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.policy import Floats
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile, load_profile
from flower_vla_ros.sim.mujoco.world import STEP_NS, World
from flower_vla_ros.sim.tasks import Task, draw_layout, episode_random


@dataclass(frozen=True)
class Assignment:
    instruction: str
    wrong_instruction: str
    """An instruction that asks for another object in the same scene."""
    time_limit_s: float


@dataclass(frozen=True)
class Reading:
    joints: Values
    pose: Pose | None
    """What the profile's `pose_topic` would carry."""
    tool_in_world: Floats
    """The tool's position, for measuring smoothness. No policy sees it."""
    success: bool


class Environment(Protocol):
    """A simulator that stands still between calls."""

    profile: Profile
    description: str | None
    """What `robot_description` would carry."""

    def reset(self, seed: int, episode: int) -> Assignment: ...

    def read(self) -> Reading: ...

    def photograph(self, camera: str, width: int, height: int) -> Frame:
        """Captures the present view of a camera role or of `overview`. It is rendered only if the result is called."""
        ...

    def advance(self, command: Values | None) -> None:
        """Take the command, if any, and run for one of the profile's command periods."""
        ...


class MujocoEnvironment:
    def __init__(self, task: Task) -> None:
        self.world = World(task)
        self.profile = load_profile(task.robot.profile)
        self.description: str | None = task.robot.description

    def reset(self, seed: int, episode: int) -> Assignment:
        layout = draw_layout(self.world.task, episode_random(seed, episode))
        self.world.reset(layout)
        return Assignment(layout.instruction, layout.wrong_instruction, self.world.task.time_limit_s)

    def read(self) -> Reading:
        world, pose = self.world, None
        if self.profile.end_effector:
            tool = world.tool_pose
            pose = Pose(tool.position, Rotation.from_quat(tool.quaternion))
        joints = dict(zip(world.task.robot.joints, world.joint_positions.tolist(), strict=True))
        return Reading(joints, pose, world.tool_in_world, world.success)

    def photograph(self, camera: str, width: int, height: int) -> Frame:
        return self.world.photograph(camera, width, height)

    def advance(self, command: Values | None) -> None:
        self.world.drives.command(command or {}, self.profile.period_s)
        self.world.step(round(self.profile.period_s * 1e9 / STEP_NS))
