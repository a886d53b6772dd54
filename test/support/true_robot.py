"""A robot with the flaws of real ones, whose true state a test can compare with what its sensors report."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
from support.loop import Loop
from support.robots import JOINTS, POSE_OUTPUT, IdealRobot, ScriptedPolicy, arm, spec_for, with_noise

from flower_vla_ros.robots.channels import POSE, TWIST
from flower_vla_ros.robots.pose import Pose

KINDS = ("joints", "pose", "twist")
M_PER_RAD = 0.2
"""The end effector's flaws in metres are this share of their size in radians."""
_SIZES = np.repeat([M_PER_RAD, 1.0], 3)
_GREY = np.full((8, 8, 3), 100, np.uint8)


@dataclass(frozen=True)
class Flaws:
    delay_s: float = 0.0
    lag_s: float = 0.0
    """The time constant of a first-order lag."""
    sag_rad: float = 0.0
    slider: float = 1.0
    noise_rad: float = 0.0
    resolution_rad: float = 0.0
    sensor_every: int = 1
    """The sensors publish once in this many command periods."""
    camera_ahead_s: float = 0.0


class TrueRobot(IdealRobot):
    """`joints` and `tool` are where it is. `positions` and `pose` are what it reports."""

    def __init__(self, profile, flaws, random):
        super().__init__(profile)
        self.flaws, self._random = flaws, random
        self.joints, self.tool = np.zeros(len(JOINTS)), self.pose
        self.joint_target = self.tool_target = None
        self._sag = np.array([0, 0, -M_PER_RAD, 0, 1, 0]) * flaws.sag_rad
        self._time_s, self._twist_s, self._velocity, self._inbox = 0.0, -math.inf, np.zeros(6), deque()
        self.active = True
        """An inactive controller keeps the last command, and carries it out when it is activated."""
        self.blocked = False
        self.drift = 0.0
        """How fast something else moves it, in rad/s."""
        self.sensor_offset = 0.0
        self.sensors_frozen = False
        self.narrowest_grip = 0.0
        self.speed = 0.0
        """The true speed in the last period, as a share of the limit."""

    def obey(self, command):
        self._inbox.append((self._time_s + self.flaws.delay_s, command))

    def advance(self, seconds):
        while self._inbox and self._inbox[0][0] <= self._time_s + 1e-9:
            self._take(self._inbox.popleft()[1])
        self._time_s += seconds
        share = 1 - math.exp(-seconds / self.flaws.lag_s) if self.flaws.lag_s else 1.0
        free, effector = self.active and not self.blocked and not self.drift, self.profile.end_effector
        top = np.array([effector.linear.max_velocity, effector.angular.max_velocity]) * seconds
        top_joint = self.profile.joints[JOINTS[0]].max_velocity * seconds
        stride, motion = np.zeros(len(JOINTS)), np.zeros(6)
        # At its full setting the slider limits nothing, so that a step in the commands shows in the robot's speed.
        slider = self.flaws.slider if self.flaws.slider < 1 else math.inf
        if self.joint_target is not None and free:
            wanted = (self.joint_target - self.flaws.sag_rad - self.joints) * share
            stride = wanted.clip(-slider * top_joint, slider * top_joint)
        if self.tool_target and free:
            motion = self.tool.motion_to(self.tool_target.moved(self._sag)) * share
            lengths = np.linalg.norm(motion.reshape(2, 3), axis=1) + 1e-15
            motion *= np.minimum(slider * top / lengths, 1).repeat(3)
        elif timeout_s := self.profile.outputs[-1].controller_timeout_s:
            fresh = self._time_s - self._twist_s <= timeout_s
            self._velocity += (self.twist * self.flaws.slider * fresh - self._velocity) * share
            motion = self._velocity * seconds * free
        self.speed = max(abs(stride).max() / top_joint, *np.linalg.norm(motion.reshape(2, 3), axis=1) / top)
        stride[1] += self.drift * seconds
        motion[1] += self.drift * M_PER_RAD * seconds
        self.joints = self.joints + stride
        self.tool = self.tool.moved(motion) if motion.any() else self.tool

    def measure(self, *, pose):
        if self.sensors_frozen:
            return
        self.positions |= zip(JOINTS, self._coarse(self.joints + self._errors(len(JOINTS)), 1).tolist(), strict=True)
        if pose:
            seen = self.tool.moved(self._errors(6) * _SIZES)
            self.pose = Pose(self._coarse(seen.position, M_PER_RAD), seen.orientation)

    def _take(self, command):
        if JOINTS[0] in command:
            self.joint_target = np.array([command[name] for name in JOINTS])
        if "finger" in command:
            self.positions["finger"] = max(command["finger"], self.narrowest_grip)
        if POSE[0] in command:
            self.tool_target = Pose.from_values(command)
        if TWIST[0] in command:
            self.twist, self._twist_s = np.array([command[name] for name in TWIST]), self._time_s

    def _errors(self, count):
        errors = self._random.normal(0, self.flaws.noise_rad, count)
        errors[1] += self.sensor_offset
        return errors

    def _coarse(self, values, scale):
        step = self.flaws.resolution_rad * scale
        return np.round(values / step) * step if step else values


class TrueLoop(Loop):
    """An arm of one of `KINDS` under a policy that plays `action`, with cameras that have noise."""

    def __init__(self, kind, flaws=None, seed=0, *, rate_hz=50, safety=None, **options):
        output = {"effector_output": POSE_OUTPUT} if kind == "pose" else {}
        profile = arm(command_rate_hz=rate_hz, safety=safety or {}, **output)
        self.kind, self._random, self._count = kind, np.random.default_rng(seed), -1
        self.action = np.zeros(8 if kind == "joints" else 7)
        self.picture = lambda: with_noise(_GREY, self._random)
        spec = spec_for(profile, "joint_single" if kind == "joints" else "eef_delta")
        robot = TrueRobot(profile, flaws or Flaws(), self._random)
        super().__init__(profile, ScriptedPolicy(spec, lambda _: self.action), robot=robot, **options)
        self.run(1.2)

    def head_for(self, direction):
        """Makes the policy move along the first axis or joint, as far as it can: 1 is forwards, and 0 stays."""
        if self.kind == "joints":
            self.action[0] = 1.9 * direction or self.robot.joints[0]
        else:
            self.action[0] = 0.008 * direction

    def sense(self, stamp_ns=None):
        self._count += 1
        if self._count % self.robot.flaws.sensor_every:
            return
        robot, sensors = self.robot, self.supervisor.sensors
        robot.measure(pose=self.kind != "joints")
        if "joints" not in self.silent:
            self.supervisor.on_joints(robot.positions, self.ros_ns, self.now)
            sensors.pose.add(robot.pose, self.ros_ns, self.ros_ns)
        for role in sensors.cameras.keys() - self.silent:
            sensors.cameras[role].add(lambda: _GREY, self.ros_ns + round(robot.flaws.camera_ahead_s * 1e9), self.ros_ns)
            sensors.look_at(role, self.picture, self.ros_ns)

    def run_until_stopped(self, seconds):
        """How long it ran. It fails if that would be longer than `seconds`."""
        began_ns = self.ros_ns
        while not self.supervisor.cause:
            assert self.ros_ns - began_ns < seconds * 1e9, f"It has not stopped after {seconds} s."
            self.run(self.profile.period_s)
        return (self.ros_ns - began_ns) / 1e9
