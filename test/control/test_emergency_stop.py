"""Several publishers of one emergency stop, and what pressing it does to a gripper."""

import pytest
from support.loop import Loop, column
from support.robots import GRIPPER, IdealRobot, ScriptedPolicy, arm, spec_for

from flower_vla_ros import FlowerError
from flower_vla_ros.control.emergency_stop import EmergencyStop
from flower_vla_ros.robots.schema import Safety

S = 10**9


def heard(*messages, latched="a"):
    """Each message is a time in seconds, a publisher and its value."""
    stop = EmergencyStop("/estop", Safety())
    for time_s, publisher, pressed in messages:
        stop.hear(publisher, pressed, round(time_s * S))
    stop.set_publishers({publisher for _, publisher, _ in messages}, latched, round(messages[-1][0] * S))
    return stop


def test_one_publisher_cannot_release_another_ones_stop():
    stop = heard((0, "a", False), (0, "b", False), (1, "a", True), (1.1, "b", False))
    assert "is pressed" in stop.problem(2 * S)
    stop.hear("a", False, 3 * S)
    assert stop.problem(3 * S) is None


@pytest.mark.parametrize(("period_s", "timeout_s"), [(0.002, 0.5), (0.1, 0.5), (1, 2.5)])
def test_one_that_repeats_counts_as_pressed_while_it_is_silent(period_s, timeout_s):
    stop = heard((0, "a", False), *((index * period_s, "b", False) for index in range(round(4 / period_s) + 1)))
    assert stop.problem(round((4 + timeout_s - 0.05) * S)) is None
    assert "safety.emergency_stop_timeout_s" in stop.problem(round((4 + timeout_s + 0.05) * S))
    stop.hear("b", False, 9 * S)
    assert stop.problem(9 * S) is None


def test_it_is_not_known_until_every_publisher_has_been_heard_or_has_had_time_to_be():
    stop = EmergencyStop("/estop", Safety())
    stop.hear("b", False, 0)
    stop.set_publishers({"a", "b"}, "a", S)
    assert not stop.is_known
    stop.set_publishers({"a", "b"}, "a", 3 * S)
    assert stop.is_known
    assert heard((0, "a", False), (0, "b", False)).is_known


def test_a_burst_or_a_few_presses_are_not_a_heartbeat():
    burst = [(time_s, "a", False) for time_s in (0, 0.001, 0.1, 0.101, 0.2, 0.201)]
    presses = [(1 + index / 2, "a", index % 2 == 0) for index in range(8)]
    assert heard(*burst, *presses).problem(100 * S) is None


@pytest.mark.parametrize("pressed", [False, True])
def test_a_lost_publisher_counts_as_pressed_until_a_new_one_takes_its_place(pressed):
    stop = heard((0, "a", pressed), (0.1, "b", False))
    stop.set_publishers({"b"}, (), 5 * S)
    stop.hear("b", False, 6 * S)
    assert "lost its publisher" in stop.problem(6 * S)
    stop.hear("c", False, 7 * S)
    assert stop.problem(7 * S) is None


def test_a_killed_driver_is_replaced_by_one_that_was_heard_before_it_left_the_graph():
    stop = heard((0, "a", False), (10, "c", False))
    stop.set_publishers({"c"}, (), 25 * S)
    assert stop.problem(25 * S) is None


def test_a_press_and_a_release_from_the_command_line_leave_nothing_behind():
    stop = heard((0, "a", False), (5, "press", True))
    stop.set_publishers({"a"}, "a", 6 * S)
    assert stop.problem(6 * S)
    stop.hear("release", False, 7 * S)
    stop.set_publishers({"a"}, "a", 8 * S)
    assert stop.problem(8 * S) is None


def test_publishers_that_ros_does_not_tell_apart_need_topics_of_their_own():
    stop = EmergencyStop("/estop", Safety())
    stop.hear(None, False, 0)
    stop.set_publishers({"a"}, "a", 0)
    assert stop.problem(0) is None
    stop.set_publishers({"a", "b"}, "a", S)
    assert "its own topic" in stop.problem(S)


@pytest.mark.parametrize("key", ["emergency_stop", "dead_man"])
def test_a_blank_button_is_an_error(key):
    with pytest.raises(FlowerError, match=f"safety.{key}: it is blank"):
        arm(safety={key: None})


class SlowHand(IdealRobot):
    """Its finger takes two seconds for a stroke, and stops at an object that is half as wide."""

    target = GRIPPER["open"]

    def obey(self, command):
        self.target = command["finger"]

    def advance(self, seconds):
        at, travel = self.positions["finger"], GRIPPER["open"] * seconds / 2
        self.positions["finger"] = max(min(max(self.target, at - travel), at + travel), GRIPPER["open"] / 2)


@pytest.mark.parametrize(("after_s", "grasped"), [(0.5, False), (2, True)])
def test_it_halts_a_closing_gripper_but_keeps_a_finished_grasp(after_s, grasped):
    profile = arm(safety={"emergency_stop": "estop"})
    hand = SlowHand(profile, {"finger": GRIPPER["open"]})
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "eef_delta"), [0] * 7), robot=hand)
    loop.supervisor.on_emergency_stop(False)
    loop.start().run(after_s)
    loop.supervisor.on_emergency_stop(True)
    at = hand.positions["finger"]
    holds = column(loop.run(1), "finger")
    assert holds == pytest.approx([0 if grasped else at] * 3)
    assert hand.positions["finger"] == pytest.approx(at)
