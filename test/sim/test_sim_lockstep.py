import json
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from rclpy.parameter import Parameter
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from support.checkpoints import write_tiny_checkpoint
from support.processes import module
from support.robots import ScriptedPolicy, arm, spec_for
from support.ros import StandInRobot, ros_graph, running_node
from typer.testing import CliRunner

from flower_vla_ros import load_policy
from flower_vla_ros.cli import build_app
from flower_vla_ros.control.parameters import resolve
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.environment import MujocoEnvironment
from flower_vla_ros.evaluation.rollout import DirectRunner, EvalSettings
from flower_vla_ros.evaluation.rollout_ros import RosRunner
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.ros.lockstep import LockstepSim
from flower_vla_ros.sim.ros.node import SimSettings
from flower_vla_ros.sim.tasks import TASKS

BIMANUAL = load_profile("sim_bimanual")


class Recorded(MujocoEnvironment):
    """Episodes of a second, and every coordinate of the physics in each period."""

    def __init__(self, task):
        super().__init__(replace(TASKS[task], time_limit_s=1))
        self.path = []

    def read(self):
        self.path.append(self.world._data.qpos.copy())
        return super().read()


def tiny_policy(folder, profile, space):
    """Its actions depend on two frames of each camera, the state, the instruction, the noise and the last chunk."""
    spec = spec_for(profile, space, frames=2)
    ranges = [(-0.02, 0.02)] * 6 + [(0, 1)] if space == "eef_delta" else None
    if space == "joint_single":  # Near the start, because leaving the workspace would stop the arm.
        ranges = [(home - 0.1, home + 0.1) for home in TASKS["arm-pick"].robot.home[:7]] + [(0, 1)]
    return load_policy(write_tiny_checkpoint(folder, spec, action_range=ranges))


@contextmanager
def joined(graph, node, close):
    graph.executor.add_node(node)
    try:
        yield
    finally:
        graph.executor.remove_node(node)
        close()


def lockstep_node(graph, profile, policy, **given):
    return running_node(graph, profile, policy, **{"lockstep": True, "autostart": True, "instruction": ""} | given)


@contextmanager
def simulator(graph):
    settings = SimSettings(lockstep=True, real_time_factor=10, width=32, height=24)
    sim = LockstepSim(settings, namespace=graph.namespace)
    with joined(graph, sim, sim.destroy_node):
        yield sim


def driving():
    return ScriptedPolicy(spec_for(BIMANUAL, "bimanual_nav"), lambda observation: [*observation.state, 0.2, 0.1])


def run_for(graph, world, seconds):
    end_ns = world.time_ns + seconds * 1e9
    graph.wait_for(lambda: world.time_ns >= end_ns)


@pytest.mark.parametrize(
    ("task", "space", "options"),
    [
        ("bimanual-pick", "bimanual_nav", {}),
        ("arm-pick", "eef_delta", {"delay_ms": 130, "wrong_instruction": True}),
        ("arm-pick", "joint_single", {"mode": "sync", "delay_ms": 20, "blank_cameras": True}),
    ],
)
def test_a_model_moves_the_robot_bit_for_bit_as_on_the_direct_route(tmp_path, task, space, options):
    direct, via_ros = Recorded(task), Recorded(task)
    policy, conditions = tiny_policy(tmp_path, direct.profile, space), EvalSettings(seed=2, **options)
    expected = DirectRunner(task, direct, policy, conditions).run(1).outcome
    assert RosRunner(task, via_ros, policy, conditions).run(1).outcome == expected
    assert len(direct.path) == 51
    assert np.abs(direct.path[-1] - direct.path[0]).max() > 0.01
    assert np.array_equal(via_ros.path, direct.path)


def test_the_command_gives_the_same_figures_in_parallel_and_resumes(tmp_path):
    def figures(*options):
        arguments = ["eval", "--checkpoint", "expert", "--task", "arm-pick", "--json", *map(str, options)]
        return json.loads(CliRunner().invoke(build_app(("eval",)), arguments, catch_exceptions=False).stdout)["tasks"]

    figures("--via", "ros", "--episodes", 1, "--output", tmp_path)
    via_ros = figures("--via", "ros", "--episodes", 3, "--output", tmp_path, "--workers", 2)
    assert via_ros == figures("--episodes", 3)
    assert via_ros["arm-pick"]["successes"] == 3
    with pytest.raises(FlowerError, match="via 'ros', not 'direct'"):
        figures("--output", tmp_path)


def test_a_stop_and_an_error_end_an_episode_as_on_the_direct_route():
    environment, policy = MujocoEnvironment(TASKS["bimanual-pick"]), driving()
    policy.script = [np.nan] * 16
    runners = [kind("bimanual-pick", environment, policy, EvalSettings()) for kind in (DirectRunner, RosRunner)]
    direct, via_ros = (runner.run(0).outcome for runner in runners)
    assert via_ros == direct
    assert "non-finite" in direct.stop_reason
    policy.script = lambda _: 1 / 0
    for runner in runners:
        with pytest.raises(ZeroDivisionError):
            runner.run(0)


def test_a_slow_prediction_trips_nothing_and_a_reset_repeats_the_trajectory(graph, tmp_path):
    model, slow = tiny_policy(tmp_path, BIMANUAL, "bimanual_nav"), []
    predict = model.predict

    def after_a_wait(*arguments, **options):
        time.sleep(slow.pop() if slow else 0)
        return predict(*arguments, **options)

    model.predict = after_a_wait
    paths = []
    with simulator(graph) as sim, lockstep_node(graph, BIMANUAL, model, seed=5, inference_timeout_s=0.05) as node:
        offer = sim.offer

        def note(frames):
            paths[-1].append(sim.world._data.qpos.copy())
            offer(frames)

        sim.offer = note
        for waits in ([], [1.1 * BIMANUAL.safety.max_input_age_s, 0.1], []):
            slow += waits
            paths.append([])
            sim.set_parameters([Parameter("episode", value=0)])
            sim.reset()
            # The next reset comes in the middle of a prediction.
            graph.wait_for(lambda: len(paths[-1]) > 30 and node.predicting)
        assert node.supervisor.authority == "policy"
        assert node.supervisor.instruction == sim.world.layout.instruction
    assert np.abs(paths[0][30] - paths[0][0]).max() > 0.01
    assert np.array_equal(paths[1][:31], paths[0][:31])
    assert np.array_equal(paths[2][:31], paths[0][:31])


def test_the_simulation_waits_while_the_node_is_stopped(graph):
    with (
        simulator(graph) as sim,
        lockstep_node(graph, BIMANUAL, driving(), autostart=False, instruction="mine") as node,
    ):
        world, replies = sim.world, graph.listen(String, "lockstep/done")
        graph.wait_for_status("Ready")
        assert world.time_ns == 0
        graph.start()
        run_for(graph, world, 0.5)
        assert json.loads(replies[-1].data)["command"]["base.forward"] == pytest.approx(0.2)
        graph.call("stop")
        graph.wait_for(lambda: json.loads(replies[-1].data)["command"]["base.forward"] == 0)
        hold_ns = json.loads(replies[-1].data)["time_ns"]
        graph.wait_for(lambda: node.node.get_clock().now().nanoseconds > hold_ns)
        stopped_ns = world.time_ns
        graph.call("reset")
        graph.wait_for(lambda: not node.supervisor.sensors.problem(hold_ns))
        assert world.time_ns == stopped_ns
        graph.start()
        run_for(graph, world, 0.1)
        assert node.supervisor.instruction == "mine"


def test_another_simulator_can_join_by_the_documented_messages_alone(graph):
    profile = arm()
    robot = StandInRobot(graph, profile, qos=10)
    robot.timer.cancel()
    policy = ScriptedPolicy(spec_for(profile, "joint_single"), [0.3] * 7 + [1])
    with lockstep_node(graph, profile, policy):
        graph.wait_for_status(f"Nothing arrives on {graph.namespace}/lockstep/step")
        clock, steps = graph.publisher(Clock, "/clock"), graph.publisher(String, "lockstep/step")
        replies, time_ns = graph.listen(String, "lockstep/done"), 7 * 10**9

        def publish():
            robot.frozen_stamp = Time(nanoseconds=time_ns).to_msg()
            steps.publish(String(data=json.dumps({"time_ns": time_ns, "instruction": "go"})))
            robot.publish()
            clock.publish(Clock(clock=robot.frozen_stamp))

        for bad in ("next", "[]", '{"time_ns": -1}', '{"time": 1}'):
            steps.publish(String(data=bad))
        graph.node.create_timer(0.1, publish)
        robot.silent.add("wrist")
        graph.wait_for_status(f"The step at 7.000 s lacks {graph.namespace}/wrist/image_raw.")
        robot.silent.clear()
        for _ in range(20):
            publish()
            graph.wait_for(lambda: replies and json.loads(replies[-1].data)["time_ns"] == time_ns)  # noqa: B023
            time_ns += json.loads(replies[-1].data)["period_ns"]
        assert time_ns == 7.4e9
        assert json.loads(replies[-1].data)["command"]["j0"] == pytest.approx(0.3, abs=0.01)
        graph.wait_for(lambda: robot.positions["j0"] == pytest.approx(0.3, abs=0.01))


def launched_path():
    with ros_graph() as graph:
        states = graph.listen(JointState, "joint_states")
        given = ["robot:=sim_bimanual", "sim:=mujoco", "lockstep:=true", "seed:=3", f"namespace:={graph.namespace}"]
        with module("support.node_process", *given):
            graph.wait_for(lambda: states)
            graph.start()
            graph.wait_for(lambda: stamp_ns(states[-1]) >= 1.4e9)
        return {stamp_ns(state): list(state.position) for state in states if stamp_ns(state) <= 1.4e9}


def test_two_launches_with_one_seed_give_one_trajectory():
    first = launched_path()
    assert len(first) == 21
    assert first[10**9] != first[1.4e9]
    assert launched_path() == first


def test_a_delay_needs_lockstep():
    with pytest.raises(FlowerError, match="Add lockstep:=true"):
        resolve({"delay_ms": "100"})
