"""The node under `use_sim_time`, with a stand-in simulator whose clock the test sets."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import JointState
from support.robots import ScriptedPolicy, arm, spec_for
from support.ros import StandInRobot, running_node

from flower_vla_ros.robots.command_topics import read_mirror, stamp_ns
from flower_vla_ros.ros.runtime import STEADY

PROFILE = arm()
STEP_NS, PERIOD_NS = 10_000_000, 20_000_000
SPEED = 0.2
ELSEWHERE = -1.5


class Simulator(StandInRobot):
    """As a real one does, it falls behind its factor on a slow machine, and repeats itself while it is paused."""

    def __init__(self, graph, factor=2, time_s=100):
        super().__init__(graph, PROFILE, qos=10)
        self.timer.cancel()
        self.time_ns, self.paused, self.wall_stamps, self._deaf_steps = time_s * 10**9, False, False, 0
        self._clock = graph.node.create_publisher(Clock, "/clock", 10)
        self.commands = graph.listen(JointState, "flower_vla/commands")
        graph.node.create_timer(STEP_NS / 1e9 / factor, self._step, clock=STEADY)

    def _step(self):
        self.time_ns += 0 if self.paused else STEP_NS
        self._deaf_steps -= 1
        stamp = Time(nanoseconds=self.time_ns).to_msg()
        self._clock.publish(Clock(clock=stamp))
        self.frozen_stamp = None if self.wall_stamps else stamp
        self.publish()

    def obey(self, command):
        if self._deaf_steps <= 0:
            super().obey(command)

    def teleport(self, position):
        """Commands on their way are dropped."""
        self.positions["j0"], self._deaf_steps = position, 10

    def run_for(self, seconds):
        end_ns = self.time_ns + seconds * 1e9
        self._graph.wait_for(lambda: self.time_ns >= end_ns)

    def wait_for_motion(self, distance=0.02):
        start = self.positions["j0"]
        self._graph.wait_for(lambda: self.positions["j0"] > start + distance)

    def commanded(self, since=0):
        """Each command's time in seconds, and its position of the first joint."""
        return np.array([(stamp_ns(one) / 1e9, read_mirror(one)["j0"]) for one in self.commands[since:]]).T


def turning():
    """Turns the first joint at SPEED from wherever it is. A chunk outlasts any delay of the worker's thread."""

    def chunk(observation):
        rows = np.tile(observation.state, (50, 1))
        rows[:, 0] += SPEED * 0.1 * np.arange(1, 51)
        return rows

    return ScriptedPolicy(spec_for(PROFILE, "joint_single", chunk_length=50, play_steps=50), chunk)


@contextmanager
def moving(graph, policy=None, **options):
    simulator = Simulator(graph, **options)
    with running_node(graph, PROFILE, policy or turning(), use_sim_time=True, mode="sync", autostart=True) as node:
        graph.wait_for(lambda: simulator.commands)
        simulator.wait_for_motion()
        yield simulator, node.supervisor


@pytest.mark.parametrize(("factor", "seconds"), [(0.1, 0.2), (5, 3)])
def test_rate_and_speed_are_those_of_simulation_time(graph, factor, seconds):
    with moving(graph, factor=factor) as (simulator, supervisor):
        since, began_s = len(simulator.commands), time.monotonic()
        simulator.run_for(seconds)
        assert time.monotonic() - began_s > 0.9 * seconds / factor
        times, positions = simulator.commanded(since)
        assert len(times) == pytest.approx(seconds * 1e9 / PERIOD_NS, abs=2)
        assert np.polyfit(times, positions, 1)[0] == pytest.approx(SPEED, rel=0.05)
        assert supervisor.authority == "policy"


def test_a_pause_is_no_fault_and_the_motion_goes_on_without_a_step(graph):
    with moving(graph) as (simulator, supervisor):
        simulator.paused = True
        graph.spin_for(2 * PROFILE.safety.max_input_age_s)
        assert simulator.commanded()[0][-1] <= simulator.time_ns / 1e9
        assert supervisor.authority == "policy"
        simulator.paused = False
        simulator.wait_for_motion()
        times, positions = simulator.commanded()
        assert np.diff(times).min() > 0
        assert 0 <= np.diff(positions).min() <= np.diff(positions).max() < 2 * SPEED * PERIOD_NS / 1e9


def test_sensors_that_stop_under_a_running_clock_are_a_fault(graph):
    with moving(graph) as (simulator, _):
        simulator.silent.add("wrist")
        graph.wait_for_status("stopped: Camera wrist on wrist/image_raw is stale")


@pytest.mark.parametrize("to_s", [0, 50], ids=["to zero", "part of the way"])
def test_after_a_rewind_it_goes_on_from_where_the_robot_now_is(graph, to_s):
    with moving(graph) as (simulator, supervisor):
        # Gazebo's reset leaves a paused world at time zero.
        simulator.time_ns, simulator.paused = to_s * 10**9, True
        simulator.teleport(ELSEWHERE)
        graph.spin_for(0.5)
        simulator.paused = False
        graph.wait_for(lambda: supervisor.fault or simulator.positions["j0"] > ELSEWHERE + 0.02)
        assert supervisor.authority == "policy", supervisor.cause
        times, positions = simulator.commanded()
        assert positions[times < 100] == pytest.approx(ELSEWHERE, abs=0.1)


def test_a_chunk_from_before_a_rewind_is_never_played(graph, release):
    policy, thinking = turning(), threading.Event()
    plain = policy.script

    def slow(observation):
        thinking.set()
        release.wait()
        return plain(observation)

    with moving(graph, policy) as (simulator, supervisor):
        policy.script = slow
        supervisor.set_instruction("go on")
        graph.wait_for(thinking.is_set)
        simulator.time_ns = 10**9
        simulator.teleport(ELSEWHERE)
        simulator.run_for(0.2)
        release.set()
        simulator.wait_for_motion()
        assert policy.observations[-1].state[0] == ELSEWHERE
        times, positions = simulator.commanded()
        assert np.abs(np.diff(positions[times < 100])).max() < 2 * SPEED * PERIOD_NS / 1e9


@pytest.mark.parametrize(("distance", "told"), [(ELSEWHERE, False), (-0.08, True)], ids=["by its jump", "by ~/reset"])
def test_a_reset_without_a_clock_jump_is_noticed_and_the_robot_is_not_pulled_back(graph, distance, told):
    with moving(graph) as (simulator, supervisor):
        simulator.paused = told
        place, reset_s = simulator.positions["j0"] + distance, simulator.time_ns / 1e9
        simulator.teleport(place)
        if told:
            graph.wait_for(lambda: supervisor.sensors.newest_stamp_ns() == simulator.time_ns)
            simulator.positions["j0"] = place
            assert graph.call("reset").success
            simulator.paused = False
        simulator.run_for(0.2)
        simulator.wait_for_motion()
        times, positions = simulator.commanded()
        later = times > reset_s + 0.05
        assert (positions[later] - place <= SPEED * (times[later] - reset_s + 0.02)).all()
        assert supervisor.authority == "policy"


@pytest.mark.parametrize(("use_sim_time", "fix"), [(True, "use_sim_time:=false"), (False, "use_sim_time:=true")])
def test_mixed_stamps_name_their_cause_and_nothing_moves(graph, use_sim_time, fix):
    simulator = Simulator(graph)
    simulator.wall_stamps = use_sim_time
    with running_node(graph, PROFILE, turning(), use_sim_time=use_sim_time, autostart=True):
        graph.wait_for_status("simulation time and wall time are mixed")
        assert "joint_states" in graph.status
        assert fix in graph.status
        assert "are mixed" in graph.call("start").message
        assert not simulator.commands


def test_a_silent_clock_is_named(graph):
    StandInRobot(graph, PROFILE)
    with running_node(graph, PROFILE, turning(), use_sim_time=True, autostart=True):
        graph.wait_for_status("/clock is silent")
