"""The node while its policy loads, and when the policy is replaced."""

import subprocess
import sys

import pytest
from support.robots import ScriptedPolicy, arm, spec_for
from support.ros import StandInRobot, hosted_node, new_core, patient

PROFILE = patient(arm())
GOAL = [0.1] * 7 + [1.0]


def joint_policy():
    return ScriptedPolicy(spec_for(PROFILE, "joint_single"), GOAL)


@pytest.mark.parametrize("stopped", [False, True])
def test_the_services_answer_while_the_policy_loads_and_a_stop_cancels_autostart(graph, release, stopped):
    robot = StandInRobot(graph, PROFILE)
    with new_core(graph, PROFILE, autostart=True) as core, hosted_node(graph, core):
        core.load("runs/slow", lambda: release.wait() and joint_policy())
        graph.wait_for_status("stopped: Loading runs/slow.")
        refusal = graph.call("start")
        assert (refusal.success, "Loading runs/slow" in refusal.message) == (False, True)
        if stopped:
            assert graph.call("stop").success
        release.set()
        if stopped:
            graph.wait_for_status("~/stop was called. Ready")
            graph.spin_for(0.3)
            assert not graph.heard["arm/joint_trajectory"]
            graph.start()
        graph.wait_for(lambda: robot.positions["j0"] == pytest.approx(GOAL[0]))


def test_another_policy_gets_its_own_cameras_and_outputs(graph):
    robot = StandInRobot(graph, PROFILE)
    cartesian = ScriptedPolicy(spec_for(PROFILE, "eef_delta", cameras=("primary",)), [0.005, 0, 0, 0, 0, 0, 1])

    def connections():
        node, prefix = graph.node, graph.namespace
        outputs = [node.count_publishers(f"{prefix}/{topic}") for topic in ("arm/joint_trajectory", "twist")]
        return [*outputs, node.count_subscribers(f"{prefix}/wrist/image_raw")]

    with new_core(graph, PROFILE) as core, hosted_node(graph, core):
        core.load("runs/joints", joint_policy)
        graph.start()
        graph.wait_for(lambda: robot.positions["j0"] == pytest.approx(GOAL[0]) and connections() == [1, 0, 1])
        graph.call("stop")
        core.load("runs/cartesian", lambda: cartesian)
        graph.wait_for(lambda: connections() == [0, 1, 0])
        graph.wait_for(lambda: graph.call("start").success)
        graph.wait_for(lambda: robot.pose.position[0] > 0.31)
    assert list(cartesian.observations[-1].images) == ["primary"]


@pytest.mark.parametrize(("checkpoint", "imported"), [("demo", True), ("ws://127.0.0.1:1", False)])
def test_the_worker_is_never_the_first_to_import_torch_and_a_server_needs_none(checkpoint, imported):
    """SciPy fails on the executor's thread while torch is half imported."""
    code = (
        "import sys; from flower_vla_ros.bringup import run_node\n"
        "def load(_): raise ValueError(f'torch is there: {\"torch\" in sys.modules}')\n"
        "run_node({'robot': 'sim_arm', 'checkpoint': sys.argv[1]}, load)"
    )
    ended = subprocess.run([sys.executable, "-c", code, checkpoint], capture_output=True, text=True, timeout=120)
    assert ended.stderr.endswith(f"ValueError: torch is there: {imported}\n")
