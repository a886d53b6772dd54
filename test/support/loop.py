"""A supervisor, a policy and an ideal robot on a fake clock."""

import numpy as np
from support.robots import IdealRobot

from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.inference import Answer, Predictor
from flower_vla_ros.control.parameters import Schedule
from flower_vla_ros.control.status import describe_status
from flower_vla_ros.control.supervisor import Supervisor

PICTURE = np.zeros((2, 2, 3), np.uint8)


class Loop(Predictor):
    """It is also the supervisor's predictor, whose answers take `delay_s` of the fake monotonic time."""

    def __init__(
        self, profile, policy, *, delay_s=0.0, simulated=False, autostart=False, dry_run=False, robot=None, **schedule
    ):
        self.profile, self.policy, self.delay_s = profile, policy, delay_s
        self.supervisor = Supervisor(
            profile, Schedule(**schedule), self, simulated=simulated, autostart=autostart, dry_run=dry_run
        )
        self.supervisor.set_policy(policy)
        self.supervisor.set_instruction("go")
        self.robot = robot or IdealRobot(profile)
        self.ros_ns = self.steady_ns = 10**10
        self.silent = set()
        self.pending = None
        self.requests, self.commands = [], []
        self.each_step = lambda: None
        self.settle()

    def settle(self):
        """Gives the supervisor the history of measurements that a start needs, ending now."""
        spacing_ns = round(self.profile.safety.settle_s * 1e9)
        self.ros_ns -= 3 * spacing_ns
        for _ in range(3):
            self.ros_ns += spacing_ns
            self.sense()

    @property
    def now(self):
        return Now(self.ros_ns, self.steady_ns)

    @property
    def status(self):
        return describe_status(self.supervisor, self.now)

    def sense(self, stamp_ns=None):
        stamp_ns, inputs = stamp_ns or self.ros_ns, self.supervisor.sensors
        self.supervisor.on_joints(
            {n: v for n, v in self.robot.positions.items() if n not in self.silent}, stamp_ns, self.now
        )
        if self.profile.end_effector and self.profile.end_effector.pose_topic and "pose" not in self.silent:
            inputs.pose.add(self.robot.pose, stamp_ns, self.ros_ns)
        for role, timeline in inputs.cameras.items():
            if role not in self.silent:
                timeline.add(lambda: PICTURE, stamp_ns, self.ros_ns)

    def submit(self, policy, request):
        self.requests.append(request)
        try:
            result = request.run(policy)
        except Exception as error:
            result = error
        self.pending = (self.steady_ns + self.delay_s * 1e9, request, result)

    def collect(self):
        if not self.pending or self.steady_ns < self.pending[0]:
            return None
        (_, request, result), self.pending = self.pending, None
        return Answer(request, result)

    def advance(self, seconds):
        self.robot.advance(seconds)
        self.ros_ns += round(seconds * 1e9)
        self.steady_ns += round(seconds * 1e9)

    def infer(self):
        """A step between two ticks, as after a message. Only a hold can come of it."""
        return self._obey(self.supervisor.step(self.now).command)

    def tick(self):
        return self._obey(self.supervisor.step(self.now, tick=True).command)

    def _obey(self, command):
        if command:
            self.robot.obey(command)
            self.commands.append(command)
        return command

    def run(self, seconds):
        """The commands sent meanwhile."""
        before = len(self.commands)
        for _ in range(round(seconds * self.profile.command_rate_hz)):
            self.each_step()
            self.tick()
            self.advance(self.profile.period_s)
            self.sense()
        return self.commands[before:]

    def start(self):
        self.supervisor.start(self.now)
        return self

    def teleop(self, values, stream=0):
        self.supervisor.on_teleop(self.profile.teleop.inputs[stream], values, self.now)


def column(commands, name):
    return np.array([command[name] for command in commands])


def once(first, then):
    """A script that answers `first` once."""
    answers = iter([first])
    return lambda _: next(answers, then)
