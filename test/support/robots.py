"""Small profiles and scripted policies, for tests that need no model."""

import numpy as np
from scipy.spatial.transform import Rotation

from flower_vla_ros.common.config_files import validate
from flower_vla_ros.policy import ActionChunk, Policy, PolicySpec
from flower_vla_ros.robots.action_map import describe_actions, describe_state
from flower_vla_ros.robots.channels import POSE, TWIST
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile

JOINTS = [f"j{index}" for index in range(7)]
JOINT = {"unit": "rad", "min": -2, "max": 2, "max_velocity": 2}
GRIPPER = {"open": 0.08, "closed": 0.0}
EFFECTOR = {
    "frame": "base",
    "pose_topic": "pose",
    "workspace": {"min": [-1, -1, 0], "max": [1, 1, 1]},
    "linear": {"max_velocity": 0.5},
    "angular": {"max_velocity": 2},
}
TWIST_OUTPUT = {"type": "TwistStamped", "topic": "twist", "drives": "end_effector", "controller_timeout_s": 0.2}
POSE_OUTPUT = {"type": "PoseStamped", "topic": "target"}


def arm_data(effector_output=TWIST_OUTPUT, **changes):
    """An arm that takes joint or end-effector commands, as its YAML would read."""
    return {
        "version": 1,
        "name": "arm",
        "cameras": {"primary": "primary/image_raw", "wrist": "wrist/image_raw"},
        "joint_states": ["joint_states"],
        "joints": dict.fromkeys(JOINTS, JOINT),
        "grippers": {"finger": GRIPPER},
        "end_effector": EFFECTOR,
        "actions": {"joint_single": [*JOINTS, "finger"], "eef_delta": [*TWIST, "finger"]},
        "outputs": [
            {"type": "JointTrajectory", "topic": "arm/joint_trajectory", "joints": JOINTS},
            {"type": "Float64MultiArray", "topic": "hand/commands", "joints": ["finger"]},
            effector_output,
        ],
        "safety": {"blend_s": 0.02},
    } | changes


def arm(**changes):
    return validate(Profile, arm_data(**changes), "arm.yaml")


def mobile(**changes):
    """Two arms whose drivers use the same joint names, two grippers and a base."""
    arms = {side: [f"{side}/{name}" for name in (*JOINTS[:6], "finger")] for side in ("left", "right")}
    data = {
        "version": 1,
        "name": "mobile",
        "cameras": {"primary": "primary/image_raw", "wrist": "wrist/image_raw/compressed"},
        "joint_states": [{"topic": f"{side}/joint_states", "prefix": f"{side}/"} for side in arms],
        "joints": {name: JOINT for names in arms.values() for name in names[:6]},
        "grippers": {names[6]: GRIPPER for names in arms.values()},
        "base": {"forward": {"max_velocity": 0.5}, "yaw": {"max_velocity": 1}},
        "actions": {"bimanual_nav": [*arms["left"], *arms["right"], "base.forward", "base.yaw"]},
        "outputs": [
            {"type": "JointTrajectory", "topic": "left/trajectory", "joints": arms["left"], "prefix": "left/"},
            {"type": "JointState", "topic": "right/command", "joints": arms["right"], "prefix": "right/"},
            {"type": "Twist", "topic": "cmd_vel", "drives": "base", "controller_timeout_s": 0.3},
        ],
        "safety": {"blend_s": 0.02},
    }
    return validate(Profile, data | changes, "mobile.yaml")


def spec_for(profile, space, **changes):
    """What a policy trained through `profile` declares."""
    fields = {
        "action_space": space,
        "actions": describe_actions(profile, space),
        "state": describe_state(profile, space),
        "cameras": tuple(profile.cameras),
        "image_size": 32,
        "rate_hz": 10,
        "chunk_length": 8,
        "play_steps": 4,
        "robot": profile.name,
    }
    return PolicySpec(**fields | changes)


class ScriptedPolicy(Policy):
    """Answers with `script(observation)`, or with `script` itself: one row for every step, or a whole chunk."""

    def __init__(self, spec, script):
        self._spec, self.script, self.observations = spec, script, []

    @property
    def spec(self):
        return self._spec

    def infer(self, requests):
        observations = [request.observation for request in requests]
        self.observations += observations
        rows = [self.script(observation) if callable(self.script) else self.script for observation in observations]
        shape = (self.spec.chunk_length, len(self.spec.actions))
        return [ActionChunk(np.broadcast_to(np.asarray(row, float), shape), self.spec.action_names) for row in rows]


def with_noise(rgb, random):
    return rgb ^ random.integers(0, 2, rgb.shape, np.uint8)


class IdealRobot:
    """Is wherever it was last told to be."""

    def __init__(self, profile, positions=None, position=(0.3, 0.0, 0.4), rotation_vector=(0.0, 0.0, 0.0)):
        self.profile = profile
        self.positions = dict.fromkeys(profile.joints, 0.0) | {s.joint: s.open for s in profile.strokes.values()}
        self.positions |= positions or {}
        self.pose = Pose(np.array(position), Rotation.from_rotvec(rotation_vector))
        self.twist = np.zeros(6)

    def obey(self, command):
        for name, value in command.items():
            if name in self.profile.joints:
                self.positions[name] = value
            elif name in self.profile.grippers:
                stroke, opening = self.profile.strokes[name], self.profile.grippers[name].opening(value)
                self.positions[stroke.joint] = stroke.closed + opening * (stroke.open - stroke.closed)
        if POSE[0] in command:
            self.pose = Pose.from_values(command)
        if TWIST[0] in command:
            self.twist = np.array([command[name] for name in TWIST])

    def advance(self, seconds):
        if self.twist.any():
            self.pose = self.pose.moved(self.twist * seconds)
