"""The speed at the hardware, when a trajectory controller samples the node's stream of trajectories."""

import numpy as np
import pytest
from support.trajectory_sampling import SampledJoint

from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.trajectory_points import ControllerTiming, TrajectoryPoints

SPEED, PERIOD_NS, START_NS = 0.5, 20_000_000, 10**12


def ramp(timing, *, ahead_s=lambda _: 0.0, stall_s=0.0, horizon_s=0.04):
    """The speed in each cycle of a 2 s ramp, and how far the joint is from the last command 0.2 s after it."""
    points, random = TrajectoryPoints(0.02, horizon_s, 0.01), np.random.default_rng(0)
    points.timing = timing
    joint, messages, position, last_ns = SampledJoint(timing.rate_hz, humble=timing.samples_late), [], 0.0, START_NS
    for tick in range(1, 101):
        time_ns = START_NS + tick * PERIOD_NS + round(stall_s * 1e9) * (tick > 50)
        ahead_ns, latency_ns = round(ahead_s(tick) * 1e9), int(random.integers(200_000, 5_000_000))
        position, last_ns = position + SPEED * min(tick / 10, 1) * min(time_ns - last_ns, PERIOD_NS) / 1e9, time_ns
        points.add_age(ahead_ns + latency_ns)
        stamp_ns, sent = points.trajectory([position], Now(time_ns + ahead_ns, time_ns))
        assert (stamp_ns or time_ns + ahead_ns) + sent[-1][0] <= time_ns + ahead_ns + 200_000_000
        messages.append((time_ns + latency_ns, stamp_ns, [(after_ns, one) for after_ns, (one,) in sent]))
    commands = []
    for now_ns in range(START_NS, last_ns + 200_000_000 + joint.cycle_ns, joint.cycle_ns):
        while messages and messages[0][0] <= now_ns:
            joint.receive(*messages.pop(0)[1:], now_ns)
        commands.append(joint.update(now_ns))
    return np.diff(commands) * timing.rate_hz, abs(commands[-1] - position)


def middle(speeds):
    return speeds[len(speeds) // 4 : -len(speeds) // 4]


@pytest.mark.parametrize("humble", [False, True])
@pytest.mark.parametrize("rate_hz", [10, 50, 100, 500])
def test_stamped_points_move_the_joint_at_the_commanded_speed(rate_hz, humble):
    speeds, error = ramp(ControllerTiming(rate_hz, humble, keeps_time=True))
    np.testing.assert_allclose(middle(speeds), SPEED, rtol=0.01)
    assert speeds.max() <= SPEED * 1.01
    assert error < 1e-9


@pytest.mark.parametrize(("rate_hz", "low", "high"), [(100, 0.33, 0.67), (500, 0.41, 0.99)])
def test_the_stand_in_ripples_on_single_points_as_the_genuine_controller_was_measured_to(rate_hz, low, high):
    speeds = middle(ramp(ControllerTiming(rate_hz))[0])
    assert np.percentile(speeds, [3, 97]) == pytest.approx([low, high], abs=0.08)


@pytest.mark.parametrize("rate_hz", [10, 50])
def test_humbles_controller_moves_at_or_below_the_command_rate_without_stamps(rate_hz):
    speeds, error = ramp(ControllerTiming(rate_hz, samples_late=True))
    np.testing.assert_allclose(middle(speeds), SPEED, rtol=0.01)
    assert error < 1e-9


@pytest.mark.parametrize("ahead_s", [-0.1, 0.03, 5])
def test_another_clock_gets_no_stamps(ahead_s):
    speeds, error = ramp(ControllerTiming(100, keeps_time=True), ahead_s=lambda _: ahead_s)
    np.testing.assert_array_equal(speeds, ramp(ControllerTiming(100))[0])
    assert error < 1e-9


@pytest.mark.parametrize("step_s", [-2, -0.1, 0.1, 2])
def test_a_step_of_our_clock_neither_stalls_nor_jerks_the_joint(step_s):
    speeds, error = ramp(ControllerTiming(100, keeps_time=True), ahead_s=lambda tick: step_s * (tick > 50))
    assert 0.5 * SPEED < middle(speeds).min() < speeds.max() < 1.5 * SPEED
    assert error < 1e-9


@pytest.mark.parametrize("stall_s", [0.01, 0.02, 0.05, 0.3])
def test_a_late_command_is_no_faster_than_the_others(stall_s):
    speeds, error = ramp(ControllerTiming(500, keeps_time=True), stall_s=stall_s)
    assert speeds.max() <= SPEED * 1.01
    assert error < 1e-9
