"""Faults of other policy runtimes that show on a fake clock."""

import numpy as np
import pytest
from support.loop import Loop, column
from support.robots import IdealRobot, ScriptedPolicy, arm, spec_for

from flower_vla_ros.robots.channels import TWIST

ARM = arm()


def drifting(**options):
    return Loop(ARM, ScriptedPolicy(spec_for(ARM, "eef_delta"), [0.01, 0, 0, 0, 0, 0.02, 1]), **options).start()


@pytest.mark.parametrize(
    "end", [lambda loop: loop.silent.add("wrist"), lambda loop: loop.supervisor.stop()], ids=["dead camera", "stop"]
)
def test_deltas_end_with_a_zero_twist_and_then_silence(end):
    loop = drifting()
    assert loop.run(0.5)[-1]["eef.x"] > 0
    end(loop)
    last = loop.run(ARM.safety.max_input_age_s + 0.2)[-1]
    assert [last[name] for name in TWIST] == [0] * 6
    assert loop.run(2) == []


@pytest.mark.parametrize("mode", ["auto", "sync"])
def test_a_delay_longer_than_the_chunk_makes_no_oscillation(mode):
    """24 steps late with 16 in a chunk. The policy plans a straight line from where it saw the joint."""

    def approach(observation):
        rows = np.tile(observation.state, (16, 1))
        rows[:, 0] = np.minimum(observation.state[0] + 0.02 * np.arange(1, 17), 1)
        return rows

    policy = ScriptedPolicy(spec_for(ARM, "joint_single", rate_hz=50, chunk_length=16, play_steps=16), approach)
    path = column(Loop(ARM, policy, delay_s=24 / 50, mode=mode).start().run(5), "j0")
    # A frame from a chunk's last moment shows the joint a braking distance short of where it comes to rest.
    assert (np.maximum.accumulate(path) - path).max() <= 1**2 / (2 * 10)
    assert path[-1] == pytest.approx(1)


def test_a_distant_first_target_is_approached_from_the_measured_pose_within_the_limits():
    robot = IdealRobot(ARM, positions={"j0": -1.5})
    loop = Loop(ARM, ScriptedPolicy(spec_for(ARM, "joint_single"), [1.5] + [0] * 7), robot=robot).start()
    speeds = np.diff([-1.5, -1.5, *column(loop.run(3), "j0")]) * ARM.command_rate_hz
    assert abs(speeds).max() <= 2 + 1e-9
    assert abs(np.diff(speeds)).max() * ARM.command_rate_hz <= 10 + 1e-6
    assert robot.positions["j0"] == pytest.approx(1.5)
