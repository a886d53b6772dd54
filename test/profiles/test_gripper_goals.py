"""Gripper goals between a real action client and server: in control_msgs' types wherever those are installed."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from rcl_interfaces.msg import Log
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from support import controllers as c
from support.robots import GRIPPER, JOINTS, ScriptedPolicy, arm, arm_data, spec_for
from support.ros import StandInRobot, patient, running_node

from flower_vla_ros.robots.command_topics import GOAL_TYPES
from flower_vla_ros.ros import gripper_goals

ARM = "arm/joint_trajectory"
OPEN = GRIPPER["open"]


@pytest.fixture(autouse=True)
def _goal_types(monkeypatch):
    c.carry_goals(monkeypatch)


@contextmanager
def gripping(graph, kind="GripperCommand", found=OPEN, **gripper):
    """Yields a function that has the policy ask for an opening, and returns once the node has commanded it."""
    hand = {"type": kind, "topic": "hand", "joints": ["finger"], "max_effort": 30}
    profile = patient(
        arm(
            outputs=[arm_data()["outputs"][0], hand],
            actions={"joint_single": [*JOINTS, "finger"]},
            grippers={"finger": GRIPPER | gripper},
        )
    )
    robot = StandInRobot(graph, profile, positions={"finger": found})
    policy = ScriptedPolicy(spec_for(profile, "joint_single", rate_hz=50, chunk_length=100), [0.0] * 7 + [found / OPEN])

    def ask(opening):
        # The arm's new goal shows when the chunk is being played.
        mark = 0.02 - policy.script[0]
        policy.script = [mark] + [0.0] * 6 + [opening]
        graph.wait_for(lambda: robot.positions["j0"] == pytest.approx(mark))
        more_commands(graph, 3)

    with running_node(graph, profile, policy) as node:
        ask.supervisor = node.supervisor
        yield ask


def more_commands(graph, count):
    total = len(graph.heard[ARM]) + count
    graph.wait_for(lambda: len(graph.heard[ARM]) >= total)


@pytest.mark.parametrize("kind", GOAL_TYPES)
def test_goals_need_a_server_and_are_sent_on_change_with_hysteresis_and_never_awaited(graph, kind):
    with gripping(graph, kind, binary=True, hysteresis=0.2) as ask:
        graph.wait_for_status(f"No {kind} server")
        assert not graph.call("start").success
        server = c.GripperServer(graph.node, kind, "hand")
        graph.start()
        for opening in (1.0, 0.45, 0.3, 0.0, 0.55):
            ask(opening)
        graph.wait_for(lambda: server.goals)
        assert server.positions == [0.0]
        ask(0.7)
        graph.wait_for(lambda: len(server.running) == 2)
    checker = c.GripperController(kind, "finger", OPEN)
    assert [checker.take(goal, 0) for goal in server.goals] == [{"finger": 0.0}, {"finger": OPEN}]
    assert all(handle.is_active for handle in server.running)


def test_a_width_is_sent_only_when_it_leaves_the_hysteresis(graph):
    server = c.GripperServer(graph.node, "GripperCommand", "hand")
    with gripping(graph, found=OPEN / 2, hysteresis=0.2) as ask:
        graph.start()
        ask(0.6)
        ask(0.4)
        assert not server.goals
        ask(0.71)
        graph.wait_for(lambda: server.goals)
    assert server.positions == [pytest.approx(0.705 * OPEN, abs=0.0051 * OPEN)]


@pytest.mark.parametrize(("found", "opening", "goals"), [(OPEN + 0.001, 1.0, []), (0.001, 0.0, [0.0])])
def test_a_start_sends_no_goal_to_an_open_hand_but_does_renew_a_grasp(graph, found, opening, goals):
    server = c.GripperServer(graph.node, "GripperCommand", "hand")
    with gripping(graph, found=found, binary=True) as ask:
        for starts in (1, 2):
            graph.start()
            ask(opening)
            graph.wait_for(lambda wanted=goals * starts: len(server.running) >= len(wanted))
            graph.call("stop")
    assert server.positions == goals * 2


def test_a_goal_that_was_waiting_is_not_sent_after_a_stop(graph, monkeypatch):
    answers = iter([False])
    server = c.GripperServer(graph.node, "GripperCommand", "hand", lambda _: next(answers, True))
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(gripper_goals, "time", clock)
    with gripping(graph, found=0.0, binary=True) as ask:
        graph.start()
        graph.wait_for(lambda: server.goals)
        ask(1.0)
        # Its turn comes just as the hold is sent.
        clock.monotonic = lambda: 60 * (ask.supervisor.authority == "stopped")
        graph.call("stop")
        graph.spin_for(0.3)
    assert server.positions == [0.0]


@pytest.mark.parametrize("kind", GOAL_TYPES)
def test_a_rejected_goal_is_sent_again_and_an_aborted_one_is_reported(graph, kind):
    answers = iter([False, True])
    server = c.GripperServer(graph.node, kind, "hand", lambda _: next(answers))
    log = graph.listen(Log, "/rosout")
    with gripping(graph, kind, binary=True) as ask:
        graph.start()
        ask(0.0)
        graph.wait_for(lambda: server.running)
        server.running[0].execute()
        graph.wait_for(lambda: any(f"{graph.namespace}/hand aborted the goal 0" in line.msg for line in log))
        more_commands(graph, 3)
    assert server.positions == [0.0, 0.0]


@pytest.mark.parametrize("kind", GOAL_TYPES)
def test_commands_go_on_while_the_server_blocks(graph, release, kind):
    node, executor, done = Node("hand", namespace=graph.namespace), SingleThreadedExecutor(), threading.Event()
    server = c.GripperServer(node, kind, "hand", lambda _: release.wait())
    executor.add_node(node)

    def serve():
        while not done.is_set():
            executor.spin_once(timeout_sec=0.02)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        with gripping(graph, kind, binary=True) as ask:
            graph.start()
            ask(0.0)
            graph.wait_for(lambda: server.goals)
            more_commands(graph, 40)
            ask(1.0)
            assert server.positions == [0.0]
            release.set()
            graph.wait_for(lambda: server.positions[-1] == OPEN)
    finally:
        release.set()
        done.set()
        thread.join()
        executor.shutdown()
        node.destroy_node()
