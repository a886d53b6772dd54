"""Whatever happens, in whatever order, no command is unsafe."""

import math
from contextlib import suppress

import numpy as np
import pytest
from support.loop import Loop
from support.robots import EFFECTOR, POSE_OUTPUT, ScriptedPolicy, arm, mobile, spec_for

from flower_vla_ros import FlowerError
from flower_vla_ros.robots.channels import POSE, TWIST
from flower_vla_ros.robots.pose import Pose

SAFETY = {"blend_s": 0.1, "emergency_stop": "estop"}
MOUSE = {"inputs": [{"type": "Twist", "topic": "mouse", "drives": "end_effector"}]}
STICK = {"inputs": [{"type": "Twist", "topic": "stick", "drives": "base"}]}
BOX = {"min": [0.25, -0.05, 0.35], "max": [0.4, 0.1, 0.45]}
NARROW = {"safety": SAFETY, "teleop": MOUSE, "end_effector": EFFECTOR | {"workspace": BOX}}
SETUPS = {
    "bimanual": (mobile(safety=SAFETY, teleop=STICK), "bimanual_nav"),
    "joints": (arm(safety=SAFETY, teleop=MOUSE), "joint_single"),
    "twist": (arm(**NARROW), "eef_delta"),
    "pose": (arm(**NARROW, effector_output=POSE_OUTPUT), "eef_delta"),
}
EPS = 1e-9
CANNOT_WAIT = {"emergency_stop", "input_missing", "input_stale", "input_frozen", "clock_mismatch", "joint_jump"}
SPEEDS = {"base.forward": 0.5, "base.yaw": 1, "linear": 0.5, "angular": 2}
"""Every joint's is 2. Each may be reached in 0.2 s."""


class Trial:
    """Two loops get the same events. In one, every chunk that a discard voids is replaced by another."""

    def __init__(self, setup, seed, poisoned):
        self.profile, space = SETUPS[setup]
        self.random, self.poisoned = np.random.default_rng(seed), poisoned
        self.spec = spec_for(self.profile, space, continues_prefix=True)
        mode = ["auto", "sync", "async", "average", "rtc"][seed % 5]
        self.loop = Loop(self.profile, ScriptedPolicy(self.spec, self.answer), mode=mode, inference_timeout_s=1.5)
        self.supervisor = self.loop.supervisor
        self.supervisor.on_emergency_stop(False)
        self.previous, self.velocities, self.policy_commands = dict(self.loop.robot.positions), {}, 0
        self.previous |= self.loop.robot.pose.values()
        self.may_jolt = False
        self.expects_rest = True

    def answer(self, _):
        actions = self.random.normal(0, self.random.choice([0.02, 1, 1e6]), (8, len(self.spec.actions)))
        luck = self.random.random()
        if luck < 0.02:
            raise MemoryError
        actions[3, 2] = self.random.choice([np.nan, np.inf]) if luck < 0.04 else actions[3, 2]
        return actions

    def void_chunk_in_flight(self):
        self.expects_rest = True
        if self.poisoned and self.loop.pending and hasattr(chunk := self.loop.pending[2], "actions"):
            self.loop.pending = (*self.loop.pending[:2], type(chunk)(-chunk.actions, chunk.names))

    def event(self):
        loop, supervisor, random = self.loop, self.supervisor, self.random
        kind = random.choice(
            ["start"] * 6
            + ["stop", "reset", "instruction", "rewind", "estop", "release", "release", "release", "takeover"]
            + ["teleop", "silence", "restore", "restore", "delay", "delay"]
        )
        before = supervisor.authority
        with suppress(FlowerError):
            if kind == "start":
                loop.start()
            elif kind == "stop":
                supervisor.stop()
            elif kind == "reset":
                supervisor.reset(loop.now)
            elif kind == "instruction":
                supervisor.set_instruction(supervisor.instruction + "!")
            elif kind == "rewind":
                loop.ros_ns -= 10**8
                supervisor.sync_clock(loop.now)
            elif kind in ("estop", "release"):
                supervisor.on_emergency_stop(kind == "estop")
            elif kind == "takeover":
                supervisor.take_over(loop.now)
            elif kind == "teleop":
                channels = self.profile.teleop.inputs[0].channels
                loop.teleop(dict(zip(channels, random.normal(0, 2, len(channels)), strict=True)))
            elif kind == "silence":
                loop.silent.add(random.choice(["primary", "wrist", "pose", *self.profile.joints]))
            elif kind == "restore":
                loop.silent.clear()
            else:
                loop.delay_s = random.choice([0, 0, 0.05, 0.3, 0.9, 2])
        if kind in ("stop", "reset", "instruction", "rewind") or supervisor.authority != before:
            self.void_chunk_in_flight()
        self.note_urgency()

    def note_urgency(self):
        cause = self.supervisor.cause
        self.may_jolt |= bool(cause and cause.code.value in CANNOT_WAIT and not cause.subject.startswith("Camera"))

    def run(self):
        loop = self.loop
        for _ in range(400):
            while self.random.random() < 0.12:
                self.event()
            self.step(loop.infer)
            while self.random.random() < 0.03:
                self.event()
            self.step(loop.tick)
            loop.advance(self.profile.period_s)
            loop.sense()
        return loop.commands

    def step(self, step):
        plan = self.supervisor.scheduler.plan
        command = step()
        self.expects_rest &= self.supervisor.scheduler.plan in (plan, None)
        self.note_urgency()
        if command or step == self.loop.tick:
            self.check(command or {})

    def velocities_of(self, command):
        """A tick without a command leaves every part at rest."""
        period_s = self.profile.period_s
        velocities = {n: (command.get(n, self.previous[n]) - self.previous[n]) / period_s for n in self.profile.joints}
        twist = np.array([command.get(name, 0.0) for name in TWIST])
        if POSE[0] in command:
            twist = Pose.from_values(self.previous).motion_to(Pose.from_values(command)) / period_s
        velocities |= {name: command.get(name, 0.0) for name in ("base.forward", "base.yaw")}
        return velocities | {"linear": twist[:3], "angular": twist[3:]}

    def check(self, command):
        profile, authority = self.profile, self.supervisor.authority
        assert all(map(math.isfinite, command.values()))
        must_rest = authority == "stopped" or (authority == "policy" and self.expects_rest)
        self.policy_commands += bool(command) and authority == "policy" and not must_rest
        velocities = self.velocities_of(command)
        for name, velocity in velocities.items():
            before, top = self.velocities.get(name, 0.0), SPEEDS.get(name, 2)
            speed, change = np.linalg.norm(velocity), top / 0.2 * profile.period_s
            assert speed <= top + EPS
            if not (self.may_jolt and speed <= EPS):
                assert np.linalg.norm(velocity - before) <= change + EPS, f"{name} jolted while {authority}"
            if must_rest:
                assert speed <= max(np.linalg.norm(before) - change, 0) + EPS, f"{name} did not brake"
        for name, value in command.items():
            if name in profile.joints:
                assert -2 <= value <= 2
            elif name in profile.grippers:
                assert 0 <= value <= 0.08
                assert not must_rest or abs(value - self.previous[name]) <= EPS
        if profile.end_effector and "pose" not in self.loop.silent:
            box, position = profile.end_effector.workspace, self.loop.robot.pose.position
            assert abs(position - position.clip(box.min, box.max)).max() <= EPS
        self.previous |= command
        self.velocities, self.may_jolt = velocities, False


@pytest.mark.parametrize("setup", SETUPS)
def test_no_command_is_non_finite_outside_a_limit_discarded_or_a_motion_while_stopped(setup):
    policy_commands = 0
    for seed in range(15):
        clean, poisoned = Trial(setup, seed, poisoned=False), Trial(setup, seed, poisoned=True)
        assert clean.run() == poisoned.run(), f"a discarded chunk changed the commands, with seed {seed}"
        policy_commands += clean.policy_commands
    assert policy_commands > 500
