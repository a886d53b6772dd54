"""The policy node against a real, headless Gazebo."""

import json

import pytest
from support.gazebo import TASK, gazebo_sim
from support.ros import patient, running_node

from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.expert_policy import ExpertPolicy

pytestmark = pytest.mark.gazebo


def test_the_experts_actions_solve_nine_of_ten_episodes_through_the_node(graph):
    profile = patient(load_profile(TASK.robot.profile))
    with (
        gazebo_sim(graph, "--episodes", 10, "--real-time-factor", 0.5, "--json") as (view, sim),
        running_node(graph, profile, ExpertPolicy(TASK, view.state), use_sim_time=True, autostart=True),
    ):
        for count in range(2, 11):
            view.wait_for_episodes(count)
        graph.wait_for(lambda: sim.poll() is not None)
        result = json.loads(sim.stdout.read())
    print(result)
    assert sim.returncode == 0
    assert len(result["episodes"]) == 10
    assert result["successes"] >= 9
