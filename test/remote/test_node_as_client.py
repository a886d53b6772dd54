"""The real node on real rclpy, with its policy behind a socket."""

from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
import pytest
from geometry_msgs.msg import Twist
from support.robots import mobile, spec_for
from support.ros import StandInRobot, patient, running_node
from support.serving import Echo, cable, client, server_process, serving, stock_server, wait_for
from trajectory_msgs.msg import JointTrajectory

from flower_vla_ros.cli.options import load
from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.remote.openpi_spec import StockServer
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.ros.lockstep import LockstepSim
from flower_vla_ros.sim.ros.node import SimSettings

PROFILE = patient(mobile())
SPEC = spec_for(PROFILE, "bimanual_nav", chunk_length=100)
DEADLINE_S = 2


def test_the_bundled_policy_is_held_when_its_server_is_killed_and_then_finishes_its_task(graph):
    options = ("demo", "--action-space", "joint_single")
    sim = LockstepSim(SimSettings(task="arm-pick", width=64, height=64), namespace=graph.namespace)
    world, scores = sim.world, sim.episodes.scores
    commands = graph.listen(JointTrajectory, "arm_controller/joint_trajectory")

    with server_process(*options) as (server, url):
        parameters = Parameters(checkpoint=url, robot="sim_arm", namespace=graph.namespace, lockstep=True, seed=0)
        with (
            closing(load(parameters)) as policy,
            running_node(graph, load_profile("sim_arm"), policy, instruction="", lockstep=True, seed=0) as node,
            graph.hosting(sim),
        ):
            home = world.joint_positions.copy()
            graph.start()
            graph.wait_for(lambda: abs(world.joint_positions - home)[:7].max() > 0.1)
            server.kill()
            graph.wait_for_status("link is down")
            assert not graph.call("start").success
            graph.wait_for(lambda: len(commands[-1].points) == 1)
            hold = commands[-1]
            assert hold.points[0].positions == pytest.approx(world.joint_positions[:7], abs=0.1)

            with server_process(*options, port=urlsplit(url).port):
                graph.wait_for_status("Ready")
                assert (commands[-1], node.supervisor.authority, scores) == (hold, "stopped", [])
                graph.start()
                limit_ns = world.time_ns + world.task.time_limit_s * 1e9
                graph.wait_for(lambda: scores or world.time_ns > limit_ns)
            assert [score.success for score in scores] == [True]


@pytest.mark.parametrize("fault", ["late", "half-open"])
def test_a_missed_deadline_holds_the_robot_and_its_reply_is_never_executed(graph, fault):
    policy, lost = Echo(SPEC), []

    def script(seen):
        """Forward, but backward in the one answer that is held up."""
        if lost == ["next"]:
            lost[0] = cut() if fault == "half-open" else policy.release.wait(90)
            return [*seen.state, -0.1, 0]
        return [*seen.state, 0.1, 0]

    policy.script = script
    StandInRobot(graph, PROFILE)
    twists = graph.heard["cmd_vel"]
    with (
        serving(policy) as url,
        cable(url) as (through, cut),
        client(through, deadline_s=DEADLINE_S) as remote,
        running_node(graph, PROFILE, remote, mode="async"),
    ):
        graph.start()
        graph.wait_for(lambda: twists and twists[-1].linear.x > 0)
        lost.append("next")
        graph.wait_for_status("no answer within")
        policy.release.set()
        wait_for(lambda: lost != ["next"])
        graph.wait_for(lambda: twists[-1] == Twist())
        graph.wait_for_status("Ready")
        assert twists[-1] == Twist()
        graph.start()
        graph.wait_for(lambda: twists[-1].linear.x > 0)
    assert min(twist.linear.x for twist in twists) == 0


def test_a_stock_server_drives_a_robot_within_the_profiles_limits(graph, tmp_path):
    keys = {"image_keys": {"primary": "high", "wrist": "wrist"}, "state_keys": {"state": "all"}}
    spec_file = tmp_path / "stock.yaml"
    spec_file.write_text(StockServer(version=1, spec=SPEC, channels_first=True, **keys).model_dump_json())
    StandInRobot(graph, PROFILE)
    twists = graph.heard["cmd_vel"]
    with (
        stock_server(lambda message: {"actions": np.tile([*message["state"], 0.6, 0], (100, 1))}) as url,
        client(url, spec_file=spec_file) as remote,
        running_node(graph, PROFILE, remote),
    ):
        graph.start()
        graph.wait_for(lambda: sum(twist.linear.x >= 0.5 for twist in twists) > 5)
    assert max(twist.linear.x for twist in twists) == 0.5
