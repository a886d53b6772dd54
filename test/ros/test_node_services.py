import threading
from itertools import pairwise

import pytest
from geometry_msgs.msg import Twist
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import JointState, Joy
from std_msgs.msg import Bool, String
from support.robots import JOINTS, ScriptedPolicy, arm, mobile, spec_for
from support.ros import StandInRobot, patient, running_node

from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.control.state import Stopped
from flower_vla_ros.ros.runtime import LATCHED

FORWARD = [0.0] * 14 + [0.2, 0.0]


def driver(profile):
    return ScriptedPolicy(spec_for(profile, "bimanual_nav", chunk_length=50), FORWARD)


def speed(graph):
    return graph.heard["cmd_vel"][-1].linear.x if graph.heard["cmd_vel"] else None


def test_it_starts_stopped_says_why_and_obeys_its_services(graph):
    profile = patient(mobile())
    with running_node(graph, profile, driver(profile), instruction=""):
        graph.wait_for_status("There is no instruction")
        graph.publisher(String, "flower_vla/instruction").publish(String(data="yes: 拿起 {0} [red]"))
        graph.wait_for_status("has not arrived")
        assert "left/j0 on left/joint_states" in graph.call("start").message
        StandInRobot(graph, profile)
        graph.wait_for_status("Ready")
        graph.spin_for(0.2)
        assert speed(graph) is None
        graph.start()
        graph.wait_for(lambda: speed(graph) == pytest.approx(0.2))
        assert graph.call("reset").success
        graph.wait_for_status("commanding")
        assert graph.call("stop").success
        graph.wait_for(lambda: speed(graph) == 0)
        graph.wait_for_status("stopped: ~/stop was called.")
        active = graph.listen(String, "flower_vla/active_instruction", LATCHED)
        graph.wait_for(lambda: [message.data for message in active] == ["yes: 拿起 {0} [red]"])


def test_an_instruction_latched_before_the_node_existed_is_heard(graph):
    graph.node.create_publisher(String, "flower_vla/instruction", LATCHED).publish(String(data="early"))
    with running_node(graph, mobile(), driver(mobile()), instruction="") as node:
        graph.wait_for(lambda: node.supervisor.instruction == "early")


def test_commands_go_on_while_inference_runs(graph, release):
    profile, policy, busy = patient(mobile()), driver(mobile()), threading.Event()
    StandInRobot(graph, profile)
    with running_node(graph, profile, policy, autostart=True):
        graph.wait_for(lambda: speed(graph))
        policy.script = lambda _: (busy.set(), release.wait(), FORWARD)[-1]
        graph.wait_for(busy.is_set)
        before = len(graph.heard["cmd_vel"])
        graph.wait_for(lambda: len(graph.heard["cmd_vel"]) > before + 10)
        release.set()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_worker_holds_the_robot(graph):
    profile, policy = patient(mobile()), driver(mobile())
    StandInRobot(graph, profile)
    with running_node(graph, profile, policy, autostart=True):
        graph.wait_for(lambda: speed(graph))
        policy.script = lambda _: exit()
        graph.wait_for_status("worker has died")
        graph.wait_for(lambda: speed(graph) == 0)
        assert not graph.call("start").success


def test_the_emergency_stop_and_the_dead_man_button_are_heard(graph):
    safety = {"emergency_stop": "estop", "dead_man": {"topic": "joy", "index": 1}, "dead_man_timeout_s": 5}
    profile = patient(mobile(safety=safety))
    StandInRobot(graph, profile)
    estop = graph.node.create_publisher(Bool, "estop", LATCHED)
    estop.publish(Bool(data=False))
    joy, buttons = graph.node.create_publisher(Joy, "joy", qos_profile_sensor_data), [0, 1]
    graph.node.create_timer(0.05, lambda: joy.publish(Joy(buttons=buttons)))
    faults = {
        "is not held": (lambda: buttons.reverse(), lambda: buttons.reverse()),
        "is pressed": (lambda: estop.publish(Bool(data=True)), lambda: estop.publish(Bool(data=False))),
        "lost its publisher": (lambda: graph.node.destroy_publisher(estop), lambda: None),
    }
    with running_node(graph, profile, driver(profile)):
        for cause, (provoke, mend) in faults.items():
            graph.start()
            graph.wait_for(lambda: speed(graph))
            provoke()
            graph.wait_for_status(cause)
            graph.wait_for(lambda: speed(graph) == 0)
            assert not graph.call("start").success
            mend()


def test_a_person_takes_over_by_button_twist_or_service_and_hands_back(graph):
    teleop = {"inputs": [{"type": "Twist", "topic": "stick", "drives": "base"}], "button": "button", "timeout_s": 1}
    profile = patient(mobile(teleop=teleop))
    StandInRobot(graph, profile)
    authority = graph.listen(String, "flower_vla/authority", LATCHED)
    with running_node(graph, profile, driver(profile)):
        stick, button, push = graph.publisher(Twist, "stick"), graph.publisher(Bool, "button"), Twist()
        graph.node.create_timer(0.02, lambda: stick.publish(push))
        graph.start()

        def pressed():
            for state in (False, True):
                button.publish(Bool(data=state))
            graph.spin_for(0.1)
            return "teleop" in graph.status

        for take_over, wanted in (
            (lambda: graph.wait_for(pressed), 0.0),
            (lambda: graph.call("takeover"), 0.0),
            (lambda: None, -0.1),
        ):
            assert graph.call("start").success
            graph.wait_for(lambda: speed(graph) == pytest.approx(0.2))
            push.linear.x = wanted
            take_over()
            graph.wait_for(
                lambda wanted=wanted: authority[-1].data == "teleop" and speed(graph) == pytest.approx(wanted)
            )
            graph.spin_for(0.1)
        assert graph.node.count_publishers(f"{graph.namespace}/cmd_vel") == 1


def test_without_a_checkpoint_teleop_passes_through(graph):
    profile = patient(arm(teleop={"inputs": [{"type": "JointState", "topic": "leader", "joints": JOINTS}]}))
    robot = StandInRobot(graph, profile)
    with running_node(graph, profile, None, instruction=""):
        leader = graph.publisher(JointState, "leader")
        graph.node.create_timer(0.02, lambda: leader.publish(JointState(name=JOINTS, position=[0.2] * 7)))
        graph.start()
        graph.wait_for(lambda: robot.positions["j6"] == pytest.approx(0.2))


def test_every_parameter_is_declared_with_a_description(graph):
    with running_node(graph, mobile(), driver(mobile()), seed=4) as running:
        assert running.node.get_parameter("seed").value == 4
        assert all(
            running.node.describe_parameter(name).description
            for name in set(Parameters.model_fields) - {"use_sim_time"}
        )


def test_simulation_time_without_a_clock_is_named(graph):
    with running_node(graph, mobile(), driver(mobile()), use_sim_time=True):
        graph.wait_for_status("/clock is silent")


def test_a_single_true_takes_over_from_the_policy_each_time_but_a_held_button_ends_no_stop(graph):
    profile = patient(mobile(teleop={"inputs": [{"type": "Twist", "topic": "stick", "drives": "base"}], "button": "b"}))
    StandInRobot(graph, profile)
    button = graph.node.create_publisher(Bool, "b", 10)
    with running_node(graph, profile, driver(profile)) as node:
        (heard,) = [one for one in node._inputs.subscriptions if one.topic.endswith("/b")]
        graph.wait_for(lambda: heard.qos == "reliable" and button.get_subscription_count())
        graph.wait_for_status("Ready")
        for service, authority in (("start", "teleop"), ("start", "teleop"), ("stop", "stopped")):
            assert graph.call(service).success
            before = heard.received
            button.publish(Bool(data=True))
            graph.wait_for(lambda before=before: heard.received > before)
            assert node.supervisor.authority == authority


def test_releasing_the_emergency_stop_does_not_autostart(graph):
    profile = patient(mobile(safety={"emergency_stop": "estop"}))
    StandInRobot(graph, profile)
    estop = graph.node.create_publisher(Bool, "estop", LATCHED)
    estop.publish(Bool(data=True))
    with running_node(graph, profile, driver(profile), autostart=True):
        graph.wait_for_status("is pressed")
        estop.publish(Bool(data=False))
        graph.wait_for(lambda: "Ready" in graph.status or speed(graph))
        graph.spin_for(0.2)
        assert speed(graph) is None


def test_stop_brakes_and_replies_only_after_its_last_command(graph):
    profile = patient(mobile())
    StandInRobot(graph, profile)
    with running_node(graph, profile, driver(profile), autostart=True) as node:
        graph.wait_for(lambda: speed(graph) == pytest.approx(0.2))
        assert graph.call("stop").success
        assert isinstance(node.supervisor.state, Stopped)
        graph.wait_for(lambda: [message.linear.x for message in graph.heard["cmd_vel"][-3:]] == [0, 0, 0])
        speeds = [message.linear.x for message in graph.heard["cmd_vel"]]
        assert max(before - after for before, after in pairwise(speeds)) <= 0.05 + 1e-9
