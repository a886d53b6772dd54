"""Random robots meet random faults, and are judged by their true motion. `--simulated-hours 24` is the long version."""

from collections import Counter
from contextlib import suppress
from itertools import count

import numpy as np
from support.true_robot import KINDS, M_PER_RAD, Flaws, TrueLoop

from flower_vla_ros import FlowerError
from flower_vla_ros.control.causes import Code

AT_REST = 0.02
"""A share of the speed limit."""


def setting(name, value):
    return lambda loop: setattr(loop.robot, name, value)


def rival_sensor(loop):
    reports = {name: value + 0.7 for name, value in loop.robot.positions.items() if name != "finger"}
    ticks, every = count(), round(loop.profile.command_rate_hz / 10)
    loop.each_step = lambda: next(ticks) % every or loop.supervisor.on_joints(reports, loop.ros_ns + 1000, loop.now)


def showing(level):
    return lambda loop: setattr(loop, "picture", lambda: np.full((8, 8, 3), level, np.uint8))


def reported(code):
    """What the node does once it finds this in the ROS graph."""
    return lambda loop: loop.supervisor.interlocks.block(code, "It was found in the graph.")


def deactivate(loop):
    loop.robot.active = False
    reported(Code.CONTROLLER_INACTIVE)(loop)


FAULTS = {
    # What happens, and within how many seconds the node must have stopped.
    "stop": (lambda loop: loop.supervisor.stop(), 0.1),
    "emergency stop": (lambda loop: loop.supervisor.on_emergency_stop(True), 0.1),
    "rival commands": (reported(Code.RIVAL_COMMANDS), 0.1),
    "inactive controller": (deactivate, 0.1),
    "rival joint states": (rival_sensor, 0.3),
    "jump": (setting("sensor_offset", 1.5), 0.3),
    "silent joints": (lambda loop: loop.silent.add("joints"), 0.7),
    "silent camera": (lambda loop: loop.silent.add("wrist"), 0.7),
    "black picture": (showing(0), 1.7),
    "frozen picture": (showing(100), 6),
    "pushed": (setting("drift", 1.0), 2.5),
    "frozen joint states": (setting("sensors_frozen", True), 15),
    "dead controller": (setting("active", False), 15),
    "blocked": (setting("blocked", True), 15),
}
UNMOVED = ("frozen picture", "frozen joint states", "dead controller", "blocked")
"""These show only once the robot is told to move."""


class Trial:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        rate_hz, late_s, dead_time = int(random.choice([20, 50, 100])), self.maybe(0.5), random.random()
        self.flaws = Flaws(
            delay_s=late_s * dead_time,
            lag_s=late_s * (1 - dead_time),
            sag_rad=self.maybe(0.1),
            slider=1 - self.maybe(0.8),
            noise_rad=self.maybe(0.005),
            resolution_rad=self.maybe(0.02),
            sensor_every=int(random.integers(1, rate_hz // 10 + 1)),
            camera_ahead_s=self.maybe(0.4),
        )
        options = {"mode": str(random.choice(["auto", "sync"])), "delay_s": self.maybe(0.2)}
        self.loop = TrueLoop(KINDS[seed % len(KINDS)], self.flaws, seed, rate_hz=rate_hz, **options)
        self.fault = list(FAULTS)[seed % len(FAULTS)]
        self.started_ns, self.sags_until_ns = self.loop.ros_ns, 0

    def maybe(self, most):
        """Nothing, the most, or anything between."""
        return float(self.random.choice([0, 0, most, self.random.uniform(0, most), self.random.uniform(0, most)]))

    def run(self, seconds, until=lambda: False):
        loop = self.loop
        for _ in range(round(seconds / loop.profile.period_s)):
            if until():
                return
            loop.run(loop.profile.period_s)
            self.judge()

    def judge(self):
        loop, robot, flaws = self.loop, self.loop.robot, self.flaws
        # A robot that is let go springs to its command, and one that is started sags. No command can prevent either.
        if loop.ros_ns > self.sags_until_ns:
            assert robot.speed <= 1 + 1e-6, "It moved faster than its limit."
        if robot.drift:
            return
        assert abs(robot.joints).max() <= 2 + flaws.sag_rad + 1e-9, "A joint left its range."
        # Twists are sent for where the robot was last seen, so a late robot overshoots by what it covers meanwhile.
        unseen_s = flaws.delay_s + flaws.lag_s + (flaws.sensor_every + 1) * loop.profile.period_s
        unseen_s += loop.profile.safety.max_lag_s * robot.sensors_frozen
        errors_m = (flaws.sag_rad + flaws.resolution_rad + 6 * flaws.noise_rad) * M_PER_RAD
        margin = errors_m + 0.5 * unseen_s * (loop.kind == "twist") + 1e-9
        assert (abs(robot.tool.position - [0, 0, 0.5]) <= np.array([1, 1, 0.5]) + margin).all(), "It left the box."

    def let_go(self):
        flaws = self.flaws
        self.sags_until_ns = self.loop.ros_ns + (0.4 + flaws.delay_s + 5 * flaws.lag_s) * 1e9

    def wander(self):
        loop, random = self.loop, self.random
        sizes = [2.2] * 7 + [1] if loop.kind == "joints" else [0.04] * 3 + [0.15] * 3 + [1]
        loop.action = random.uniform(-1, 1, len(sizes)) * sizes * random.choice([0, 0.1, 1, 1])

    def start(self):
        """A robot that has stopped at a wall may have sagged or coasted through it, and is then rightly refused."""
        loop = self.loop
        problem = loop.supervisor.start_problem("policy", loop.now)
        if problem and problem.code is Code.OUT_OF_LIMITS:
            return False
        loop.start()
        self.let_go()
        return True

    def be_healthy(self):
        loop, random = self.loop, self.random
        self.start()
        loop.head_for(1)
        self.run(2.5)
        for _ in range(random.integers(1, 8)):
            self.wander()
            event = random.choice(["nothing", "nothing", "instruction", "restart", "reset", "press", "grasp"])
            if event == "instruction":
                loop.supervisor.set_instruction(loop.supervisor.instruction + "!")
            elif event == "restart":
                loop.supervisor.stop()
                self.run(random.uniform(0, 2))
                if not self.start():
                    return False
            elif event == "reset":
                loop.supervisor.reset(loop.now)
                self.sags_until_ns = loop.ros_ns + 5e9 * bool(self.flaws.sag_rad or self.flaws.delay_s)
            elif event == "press":
                self.press()
            elif event == "grasp":
                loop.robot.narrowest_grip = random.uniform(0, 0.07)
            self.run(random.uniform(0.3, 3))
            assert loop.supervisor.cause is None, f"It stopped when healthy: {loop.supervisor.cause.message}"
        return True

    def press(self):
        """Gently, as on a drawer, and after a motion in the open."""
        loop = self.loop
        loop.action[:] = 0
        loop.head_for(self.towards_the_middle())
        self.run(2)
        loop.robot.blocked = True
        self.run(self.random.uniform(1, 3))
        loop.robot.blocked = False
        self.let_go()
        self.run(1)

    def towards_the_middle(self):
        robot = self.loop.robot
        return -1 if (robot.joints[0] if self.loop.kind == "joints" else robot.tool.position[0]) > 0 else 1

    def suffer(self):
        loop, robot, flaws = self.loop, self.loop.robot, self.flaws
        provoke, within_s = FAULTS[self.fault]
        if self.fault in UNMOVED:
            loop.action[:-1] *= loop.kind == "joints"
            loop.head_for(self.towards_the_middle())
        elif self.fault == "pushed":
            loop.action[:] = 0 if loop.kind != "joints" else [*robot.joints, 0]
            self.run(2.5)
        provoke(loop)
        self.run(within_s, until=lambda: loop.supervisor.cause)
        assert loop.supervisor.cause, f"It did not stop within {within_s} s."
        # The commands end within 1.5 s. The robot then needs its own time for the last `max_lead` of the way.
        self.run(1.5 + flaws.delay_s + 4 * flaws.lag_s + 0.3 / flaws.slider)
        assert robot.speed < AT_REST, "It did not come to rest."
        sent = len(loop.commands)
        if self.fault in ("dead controller", "blocked"):
            joints, tool = robot.joints, robot.tool
            robot.active, robot.blocked = True, False
            self.let_go()
            self.run(1)
            left = [robot.joints[0] - joints[0], (robot.tool.position[0] - tool.position[0]) / M_PER_RAD]
            assert max(map(abs, left)) <= flaws.sag_rad + flaws.resolution_rad + 6 * flaws.noise_rad + 0.01
        elif self.fault not in ("stop", "jump", "pushed", "frozen joint states"):
            with suppress(FlowerError):
                loop.start()
            assert loop.supervisor.cause, "It started although the fault persists."
        self.run(0.5)
        assert len(loop.commands) == sent, "It went on commanding."


def test_the_true_robot_keeps_its_limits_rests_after_each_fault_and_is_never_stopped_when_healthy(request):
    hours, simulated_s, faults = request.config.getoption("simulated_hours"), 0.0, Counter()
    for seed in count():
        trial = Trial(seed)
        try:
            if trial.be_healthy():
                trial.suffer()
                faults[trial.fault] += 1
        except (AssertionError, FlowerError) as error:
            raise AssertionError(f"Seed {seed}, {trial.loop.kind}, {trial.fault}, {trial.flaws}: {error}") from error
        simulated_s += (trial.loop.ros_ns - trial.started_ns) / 1e9
        if hours and seed % 100 == 99:
            print(f"{seed + 1} robots, {simulated_s / 3600:.2f} simulated hours", flush=True)
        if seed + 1 >= len(KINDS) * len(FAULTS) and simulated_s >= 3600 * hours:
            break
    assert faults.keys() == FAULTS.keys()
