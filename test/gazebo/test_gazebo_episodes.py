"""The policy node against a real, headless Gazebo."""

import json
import os
import signal

import psutil
import pytest
from support.gazebo import TASK, View, descendant, gazebo_sim
from support.processes import module
from support.ros import patient, running_node

from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.demos.expert_policy import ExpertPolicy

pytestmark = pytest.mark.gazebo


def test_the_experts_actions_solve_nine_of_ten_episodes_through_the_node(graph):
    profile = patient(load_profile(TASK.robot.profile))
    # A plan begins at its frames' moment, so the expert must see the robot as it was then.
    expert = ExpertPolicy(TASK, lambda: view.state(policy_node.supervisor.inference.request.snapshot.stamp_ns))
    with (
        gazebo_sim(graph, "--episodes", 10, "--real-time-factor", 0.5, "--json") as (view, sim),
        running_node(graph, profile, expert, use_sim_time=True, autostart=True) as policy_node,
    ):
        for count in range(2, 11):
            view.wait_for_episodes(count)
        graph.wait_for(lambda: sim.poll() is not None)
        result = json.loads(sim.stdout.read())
    assert sim.returncode == 0
    assert len(result["episodes"]) == 10
    assert result["successes"] >= 9, result


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda node: os.killpg(node.pid, signal.SIGINT), 0),
        (lambda node: node.kill(), -signal.SIGKILL),
        (lambda node: descendant(node, "world.sdf").kill(), 1),
    ],
    ids=["Ctrl-C", "node killed", "Gazebo killed"],
)
def test_sim_gazebo_runs_the_bundled_policy_and_leaves_no_process(graph, end, status):
    view = View(graph)
    with module("flower_vla_ros", "run", "sim:=gazebo", f"namespace:={graph.namespace}") as node:
        view.wait_for_episodes(1)
        start = view.state().base
        graph.wait_for(lambda: view.state().base[0] > start[0] + 0.05)
        children = psutil.Process(node.pid).children(recursive=True)
        assert len(children) >= 3
        end(node)
        assert node.wait(60) == status
        graph.wait_for(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
