"""A controller, a policy and an ideal robot on a fake clock."""

import numpy as np
from support.robots import IdealRobot

from flower_vla_ros.control.parameters import Schedule
from flower_vla_ros.control.supervisor import Now, Supervisor

PICTURE = np.zeros((2, 2, 3), np.uint8)


class Loop:
    def __init__(self, profile, policy, *, delay_s=0.0, simulated=False, robot=None, **schedule):
        self.profile, self.policy, self.delay_s = profile, policy, delay_s
        self.controller = Supervisor(profile, policy and policy.spec, Schedule(**schedule), simulated=simulated)
        self.controller.set_instruction("go")
        self.robot = robot or IdealRobot(profile)
        self.ros_ns = self.steady_ns = 10**10
        self.silent = set()
        self.pending = None
        self.requests, self.commands = [], []
        self.each_step = lambda: None
        self.sense()

    @property
    def now(self):
        return Now(self.ros_ns, self.steady_ns)

    @property
    def status(self):
        return self.controller.status(self.now)

    def sense(self, stamp_ns=None):
        stamp_ns, inputs = stamp_ns or self.ros_ns, self.controller.inputs
        self.controller.on_joints(
            {n: v for n, v in self.robot.positions.items() if n not in self.silent}, stamp_ns, self.now
        )
        if self.profile.end_effector and self.profile.end_effector.pose_topic and "pose" not in self.silent:
            inputs.pose.add(self.robot.pose, stamp_ns, self.ros_ns)
        for role, timeline in inputs.cameras.items():
            if role not in self.silent:
                timeline.add(lambda: PICTURE, stamp_ns, self.ros_ns)

    def infer(self):
        if request := self.controller.request(self.now):
            self.requests.append(request)
            try:
                result = request.run(self.policy)
            except Exception as error:
                result = error
            self.pending = (self.steady_ns + self.delay_s * 1e9, request, result)
        if self.pending and self.steady_ns >= self.pending[0]:
            (_, request, result), self.pending = self.pending, None
            self.controller.deliver(request, result, self.now)

    def advance(self, seconds):
        self.robot.advance(seconds)
        self.ros_ns += round(seconds * 1e9)
        self.steady_ns += round(seconds * 1e9)

    def tick(self):
        if command := self.controller.tick(self.now):
            self.robot.obey(command)
            self.commands.append(command)
        return command

    def run(self, seconds):
        """The commands sent meanwhile."""
        before = len(self.commands)
        for _ in range(round(seconds * self.profile.command_rate_hz)):
            self.each_step()
            self.infer()
            self.tick()
            self.advance(self.profile.period_s)
            self.sense()
        return self.commands[before:]

    def start(self):
        self.controller.start(self.now)
        return self

    def teleop(self, values, stream=0):
        self.controller.on_teleop(self.profile.teleop.inputs[stream], values, self.now)


def column(commands, name):
    return np.array([command[name] for command in commands])


def once(first, then):
    """A script that answers `first` once."""
    answers = iter([first])
    return lambda _: next(answers, then)
