"""No start before each listener has been examined, and no run with a controller or hardware that is not active."""

from types import SimpleNamespace

import pytest
from lifecycle_msgs.msg import State, TransitionEvent
from rcl_interfaces.srv import GetParameters
from rclpy.lifecycle import LifecycleNode
from rclpy.node import Node
from std_msgs.msg import Float64MultiArray
from support import controllers as c
from support.listeners import watching
from support.robots import JOINTS, ScriptedPolicy, arm, spec_for
from support.ros import StandInRobot, patient, running_node
from trajectory_msgs.msg import JointTrajectory

from flower_vla_ros.control.causes import Code
from flower_vla_ros.control.controller_states import ControllerStates
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.ros.subscriptions import interface

ORDER = [*JOINTS, "finger"]
TOPIC = "arm/commands"


def forward(kind="Float64MultiArray", **output):
    outputs = [{"type": kind, "topic": TOPIC, "joints": ORDER} | output]
    safety = {"blend_s": 0.02, "discovery_s": 0.2, "max_clock_offset_s": 0.02}
    return patient(arm(outputs=outputs, actions={"joint_single": ORDER}, safety=safety))


def subscriber(graph, name, **options):
    node = Node(name, namespace=graph.namespace, **options)
    node.create_subscription(Float64MultiArray, TOPIC, lambda _: None, 1)
    return graph.hosting(node)


def transitions(controller):
    """A function that publishes the events of a switch, as a controller of ros2_control does."""
    events = controller.create_publisher(TransitionEvent, "~/transition_event", 10)
    return lambda *states: [events.publish(TransitionEvent(goal_state=State(id=state))) for state in states]


def test_recorders_and_viewers_are_not_listeners(graph):
    profile = forward()
    problem = watching(graph, profile, profile.outputs[0])
    with subscriber(graph, "rosbag2_recorder"), subscriber(graph, "_ros2cli_7"), subscriber(graph, "flower_vla"):
        graph.wait_for(lambda: graph.node.count_subscribers(f"{graph.namespace}/{TOPIC}") == 3)
        assert "Nothing listens" in problem()


def test_a_controller_on_a_remapped_topic_is_still_examined(graph):
    profile = forward()
    problem = watching(graph, profile, profile.outputs[0])
    with subscriber(graph, "logger"), subscriber(graph, "elsewhere") as controller:
        controller.declare_parameter("joints", ORDER[::-1])
        graph.wait_for(lambda: problem() == "" or "orders its joints" in problem())
        assert "orders its joints" in problem()


def test_a_controller_whose_parameter_service_is_late_is_not_passed(graph):
    profile = forward()
    problem = watching(graph, profile, profile.outputs[0])
    with subscriber(graph, "arm", start_parameter_services=False) as controller:
        graph.wait_for(lambda: "not yet reported" in problem())
        graph.spin_for(0.5)
        assert "allow_unchecked" in problem()
        controller.create_service(GetParameters, "~/get_parameters", lambda _, nothing: nothing)
        graph.wait_for(lambda: problem() == "")


@pytest.mark.parametrize(("name", "waived"), [("microcontroller", False), ("arm", True)])
def test_a_driver_without_parameters_is_accepted_after_a_wait(graph, name, waived):
    profile = forward(allow_unchecked=waived)
    problem = watching(graph, profile, profile.outputs[0])
    with subscriber(graph, name, start_parameter_services=False):
        graph.wait_for(lambda: "not yet reported" in problem())
        graph.wait_for(lambda: problem() == "")


def test_a_lifecycle_driver_is_asked_for_its_state(graph):
    profile = forward()
    problem = watching(graph, profile, profile.outputs[0])
    with graph.hosting(LifecycleNode("driver", namespace=graph.namespace)) as driver:
        driver.create_subscription(Float64MultiArray, TOPIC, lambda _: None, 1)
        graph.wait_for(lambda: "is not active" in problem())
        driver.trigger_configure()
        driver.trigger_activate()
        graph.wait_for(lambda: problem() == "")


def test_servo_is_not_ready_while_the_controller_that_it_writes_to_is_not(graph):
    profile = load_profile("ur5e_servo")
    output = profile.outputs[0]
    problem = watching(graph, profile, output)
    with c.controller_node(graph, output.topic, {"moveit_servo.command_out_topic": TOPIC}, interface(output.ros_type)):
        graph.wait_for(lambda: f"Nothing listens on {graph.namespace}/{TOPIC}" in problem())
        with c.controller_node(graph, TOPIC, {"joints": ORDER}, Float64MultiArray) as controller:
            switch = transitions(controller)
            graph.wait_for(lambda: problem() == "")
            graph.wait_for(lambda: switch(14, 2) and "is not active" in problem())


@pytest.mark.parametrize(("tolerance", "fault"), [(0.005, "wider than 5 mm"), (0.08, "")])
def test_a_franka_hand_that_would_drop_an_object_is_refused(graph, tolerance, fault):
    profile = load_profile("franka_joint")
    problem = watching(graph, profile, profile.outputs[1])
    with graph.hosting(Node("franka_gripper", namespace=graph.namespace)) as hand:
        hand.declare_parameter("default_grasp_epsilon.outer", tolerance)
        server = c.GripperServer(hand, "GripperCommand", "~/gripper_action")
        graph.wait_for(lambda: "No GripperCommand" not in (found := problem()) and "not yet" not in found)
        assert fault in problem() if fault else problem() == ""
        server.server.destroy()


def test_even_a_brief_deactivation_stops_the_run_until_the_next_start(graph):
    profile = forward()
    StandInRobot(graph, profile)
    with (
        c.controller_node(graph, TOPIC, {"joints": ORDER}, Float64MultiArray) as controller,
        running_node(graph, profile, ScriptedPolicy(spec_for(profile, "joint_single"), [1] * 8)) as node,
    ):
        switch = transitions(controller)
        graph.wait_for(lambda: node._outputs.senders[0].listeners.controller)
        graph.start()
        graph.wait_for(lambda: graph.heard[TOPIC])
        switch(14, 2, 13, 3)
        graph.wait_for_status("Ready")
        assert node.supervisor.cause.code is Code.CONTROLLER_INACTIVE
        switch(14, 2)
        graph.wait_for(lambda: "Ready" not in graph.status)
        assert "is not active" in graph.call("start").message
        switch(13, 3)
        graph.start()


@pytest.mark.parametrize(
    ("parameters", "stamped"),
    [({}, True), ({"speed_scaling_interface_name": "speed_scaling/speed_scaling_factor"}, False)],
)
def test_trajectories_are_stamped_for_a_controller_that_keeps_our_time(graph, parameters, stamped):
    profile = forward("JointTrajectory")
    StandInRobot(graph, profile)
    parameters = c.TrajectoryController(ORDER).parameters | {"update_rate": 100} | parameters
    with (
        c.controller_node(graph, TOPIC, parameters, JointTrajectory) as controller,
        running_node(graph, profile, ScriptedPolicy(spec_for(profile, "joint_single"), [1] * 8)) as node,
    ):
        transitions(controller)
        points = node._outputs.senders[0].points
        graph.wait_for(lambda: points.timing.rate_hz and points.can_stamp == stamped)
        graph.start()
        graph.wait_for(lambda: len(graph.heard[TOPIC]) > 1)
    first, second = graph.heard[TOPIC][:2]
    assert (bool(stamp_ns(first)), len(second.points) > 1) == (stamped, stamped)


def test_inactive_hardware_stops_the_run_and_its_controller_is_left_where_the_joints_stopped(graph):
    reason = "The controller manager's services need controller_manager_msgs, which has no wheel."
    services = pytest.importorskip("controller_manager_msgs.srv", reason=reason)
    from controller_manager_msgs.msg import ControllerState, HardwareComponentState, HardwareInterface

    profile, interfaces = forward(), [f"{name}/position" for name in ORDER]
    robot = StandInRobot(graph, profile)
    listed = ControllerState(name="arm", state="inactive", required_command_interfaces=interfaces)
    offers = [HardwareInterface(name=name) for name in interfaces]
    hardware = HardwareComponentState(name="robot", state=State(id=3), command_interfaces=offers)
    answers = {
        "list_controllers": (services.ListControllers, {"controller": [listed]}),
        "list_hardware_components": (services.ListHardwareComponents, {"component": [hardware]}),
    }
    with graph.hosting(Node("manager", namespace=graph.namespace)) as manager:
        for name, (kind, fields) in answers.items():
            manager.create_service(kind, f"~/{name}", lambda *_, kind=kind, fields=fields: kind.Response(**fields))
        with (
            c.controller_node(graph, TOPIC, {"joints": ORDER, "update_rate": 100}, Float64MultiArray),
            running_node(graph, profile, ScriptedPolicy(spec_for(profile, "joint_single"), [2] * 7 + [1])) as node,
        ):
            graph.wait_for_status("--activate arm")
            listed.state = "active"
            graph.start()
            graph.wait_for(lambda: robot.positions["j0"] > 0.1)
            hardware.state.id, robot.obey = 2, lambda _: None
            graph.wait_for_status("hardware robot, which is not active")
            graph.wait_for(lambda: graph.heard[TOPIC][-1].data[0] == robot.positions["j0"])
            assert node.supervisor.cause.code is Code.CONTROLLER_INACTIVE
            assert not graph.call("start").success


def entry(name, state, **fields):
    return SimpleNamespace(name=name, state=state if isinstance(state, str) else State(id=state), **fields)


def test_only_the_hardware_that_a_controller_commands_concerns_it():
    needs = {"arm": "j0/position", "hand": "pid/finger/position"}
    controllers = [
        entry(name, "active", is_chained=False, claimed_interfaces=[], required_command_interfaces=[need])
        for name, need in needs.items()
    ]
    offers = {"robot": "j0/position", "gripper": "finger/position", "other": "left_j0/position"}
    components = [
        entry(name, 3 if name == "robot" else 2, command_interfaces=[SimpleNamespace(name=offer)])
        for name, offer in offers.items()
    ]
    states = ControllerStates()
    states.set_lists(controllers, components)
    assert states.problem("arm") is None
    assert "hardware gripper, which is not active" in states.problem("hand")
    states.set_activity([entry("arm", 3), entry("hand", 2)], [entry("robot", 2), entry("gripper", 3)])
    assert states.inactive_hardware("arm") == {"robot": {"j0"}}
    assert "--activate hand" in states.problem("hand")
