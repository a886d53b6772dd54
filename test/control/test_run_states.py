"""The state machine's states and causes, and policies that are loaded or replaced."""

import threading
import weakref
from concurrent.futures import Future
from contextlib import closing

import numpy as np
import pytest
from support.loop import Loop, column
from support.robots import JOINTS, ScriptedPolicy, arm, spec_for

from flower_vla_ros import FlowerError
from flower_vla_ros.control.causes import SHUT_DOWN, Code
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.core import Core
from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.control.state import Braking, Loading, Running, StateMachine, Stopped, Waiting
from flower_vla_ros.control.supervisor import Supervisor

LEADER = {"inputs": [{"type": "JointState", "topic": "leader", "joints": JOINTS}]}
ARM = arm(teleop=LEADER)


def reaching(goal, finger=1.0, profile=ARM, **spec):
    return ScriptedPolicy(spec_for(profile, "joint_single", **spec), [goal] * 7 + [finger])


def loading(loop):
    result = Future()
    loop.supervisor.await_policy("runs/next", result)
    return result


def test_a_run_passes_through_each_state():
    loop, states = Loop(ARM, None), []

    def note():
        states.append(type(loop.supervisor.state))

    result = loading(loop)
    note()
    result.set_result(reaching(0.5))
    for action in (lambda: loop.run(0.3), loop.start, loop.tick, loop.supervisor.stop, lambda: loop.run(0.1)):
        action()
        note()
    assert states == [Loading, Stopped, Waiting, Running, Braking, Stopped]


def test_a_transition_that_would_skip_the_checks_of_a_start_is_refused():
    with pytest.raises(RuntimeError, match="from Stopped to Running"):
        StateMachine().transition(Running("policy", limiter=None))


def jump(loop):
    loop.robot.positions["j0"] = -1.9
    loop.advance(0.001)
    loop.sense()


def fail(loop):
    loop.policy.script = [np.nan] * 8


@pytest.mark.parametrize(
    ("provoke", "code", "is_fault"),
    [
        (lambda loop: loop.supervisor.stop(), "stop", False),
        (lambda loop: loop.supervisor.on_emergency_stop(True), "emergency_stop", False),
        (lambda loop: loop.silent.add("wrist"), "input_stale", True),
        (lambda loop: loop.supervisor.set_instruction(""), "no_instruction", True),
        (lambda loop: loop.supervisor.interlocks.block(Code.OUTPUT_NOT_READY, "Gone."), "output_not_ready", True),
        (lambda loop: setattr(loop, "delay_s", 9), "inference_hung", True),
        (lambda loop: setattr(loop, "delay_s", 0.9), "inference_too_slow", True),
        (fail, "inference_failed", True),
        (jump, "joint_jump", True),
    ],
)
def test_each_stop_has_its_code(provoke, code, is_fault):
    loop = Loop(ARM, reaching(0.5), mode="async", inference_timeout_s=1).start()
    loop.run(0.2)
    assert loop.supervisor.cause is None
    provoke(loop)
    loop.run(4)
    assert (loop.supervisor.cause.code.value, bool(loop.supervisor.fault)) == (code, is_fault)


def test_the_status_updates_a_lasting_fault_and_adds_a_different_one():
    loop = Loop(ARM, reaching(0.5)).start()
    loop.silent.add("wrist")
    loop.run(2)
    assert loop.status.count("is stale") == 1
    assert "2.00 s old" in loop.status
    loop.silent = {"primary"}
    loop.run(1)
    assert loop.status.count("is stale") == 2


def test_autostart_waits_for_the_policy_and_starts_only_once():
    loop = Loop(ARM, None, autostart=True)
    result = loading(loop)
    assert loop.run(0.5) == []
    assert loop.status.startswith("stopped: Loading runs/next.")
    result.set_result(reaching(0.5))
    assert loop.run(1)[-1]["j0"] == pytest.approx(0.5)
    loop.silent.add("wrist")
    loop.run(1)
    loop.silent.clear()
    assert loop.run(1) == []


@pytest.mark.parametrize("stop", [Supervisor.stop, lambda one: [*map(one.on_emergency_stop, (True, False))]])
def test_a_stop_while_loading_cancels_autostart(stop):
    loop = Loop(ARM, None, autostart=True)
    result = loading(loop)
    stop(loop.supervisor)
    for request in (loop.supervisor.start, loop.supervisor.take_over):
        with pytest.raises(FlowerError, match="Loading runs/next"):
            request(loop.now)
    result.set_result(reaching(0.5))
    assert loop.run(1) == []
    assert "Ready" in loop.status


def test_another_policy_is_refused_while_one_runs_or_loads():
    loop = Loop(ARM, reaching(0.5)).start()
    for change in (lambda: loop.supervisor.set_policy(reaching(-0.5)), lambda: loading(loop)):
        with pytest.raises(FlowerError, match="Call ~/stop first"):
            change()
    assert loop.run(1)[-1]["j0"] == pytest.approx(0.5)
    loop.supervisor.stop()
    loading(loop)
    assert len(loop.run(1)) == 3
    with pytest.raises(FlowerError, match="Wait until the other one has loaded"):
        loading(loop)


def test_another_policy_keeps_the_grasp_and_never_gets_the_last_ones_answer():
    loop = Loop(ARM, reaching(0.5, finger=0.0)).start()
    loop.run(1)
    loop.delay_s = 0.5
    loop.run(0.4)
    assert loop.pending
    loop.supervisor.stop()
    loop.robot.obey, loop.delay_s = lambda _: None, 0
    loop.robot.positions["finger"] = 0.01
    loop.supervisor.set_policy(reaching(0.4, finger=0.0, chunk_length=5, cameras=("primary",)))
    loop.silent.add("wrist")
    loop.run(0.3)
    commands = loop.start().run(1.5)
    assert (loop.supervisor.authority, commands[-1]["j0"]) == ("policy", pytest.approx(0.4))
    assert set(column(commands, "finger")) == {0.0}


@pytest.mark.parametrize("fault", ["unreadable", "unfit"])
def test_a_policy_that_cannot_be_used_leaves_the_old_one_in_place(fault):
    loop = Loop(ARM, reaching(0.5), autostart=True)
    result = loading(loop)
    if fault == "unreadable":
        result.set_exception(FlowerError("It has no overhead."))
    else:
        result.set_result(reaching(-0.5, cameras=("overhead",)))
    assert loop.run(0.5) == []
    assert loop.supervisor.cause.code is Code.LOAD_FAILED
    assert loop.status.startswith("stopped: runs/next could not be loaded.")
    assert "overhead" in loop.status
    assert loop.start().run(1)[-1]["j0"] == pytest.approx(0.5)


def test_a_urdf_that_arrived_before_the_policy_limits_it_although_another_followed():
    profile = arm(joints={name: {"unit": "rad"} for name in JOINTS})
    loop = Loop(profile, ScriptedPolicy(spec_for(profile, "eef_delta"), [0] * 7))
    joint = '<joint name="{}" type="revolute"><limit lower="-0.5" upper="0.5" velocity="1"/></joint>'
    for joints in (JOINTS, ["camera_pan"]):
        loop.supervisor.set_urdf(f"<robot>{''.join(map(joint.format, joints))}</robot>")
    loop.supervisor.set_policy(reaching(1.0, profile=profile))
    loop.run(0.3)
    assert loop.start().run(2)[-1]["j0"] == pytest.approx(0.5)


def test_only_a_start_from_a_stop_makes_the_gripper_goals_forgotten():
    loop = Loop(ARM, reaching(0.5)).start()
    assert loop.supervisor.step(loop.now).started_from["finger"] == 0.08
    loop.supervisor.take_over(loop.now)
    assert loop.supervisor.step(loop.now).started_from is None


def test_after_a_disconnection_the_emergency_stop_must_be_heard_again():
    loop = Loop(arm(safety={"emergency_stop": "estop"}), reaching(0.5))
    loop.supervisor.on_emergency_stop(False)
    loop.start().run(0.1)
    loop.supervisor.disconnect(SHUT_DOWN)
    assert loop.status == "stopped: The node has shut down."
    loop.supervisor.connect()
    loop.run(0.1)
    with pytest.raises(FlowerError, match="emergency stop is unknown"):
        loop.start()


def test_policies_load_on_the_worker_and_a_replaced_one_is_freed():
    threads, policies, finished = [], [], threading.Semaphore(0)

    def load():
        threads.append(threading.current_thread().name)
        policies.append(weakref.ref(policy := reaching(0.5)))
        return policy

    with closing(Core(Parameters(), ARM)) as core:
        core.worker.set_listener(lambda *_: finished.release())
        for _ in range(2):
            core.load("runs/next", load)
            assert finished.acquire(timeout=30)
            core.supervisor.step(Now(1, 1))
        assert threads == ["inference"] * 2
        assert [policy() for policy in policies] == [None, core.supervisor.policy]
