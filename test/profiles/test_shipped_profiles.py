"""Each shipped profile's commands, over real rclpy, against the rules of the controllers that they are for."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from geometry_msgs.msg import TwistStamped
from rclpy.qos import qos_profile_sensor_data
from rosbags.rosbag2 import StoragePlugin, Writer
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from support import controllers as c
from support.recordings import STORE
from support.robots import ScriptedPolicy, spec_for
from support.ros import StandInRobot, patient, running_node
from support.training import finetune, read_samples, run

from flower_vla_ros.robots.channels import BASE, TWIST
from flower_vla_ros.robots.profile import load_profile, shipped_profiles
from flower_vla_ros.ros import preflight
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.ros.subscriptions import interface

FR3 = [f"fr3_joint{number}" for number in range(1, 8)]
PANDA = [*(f"panda_joint{number}" for number in range(1, 8)), "panda_finger_joint1", "panda_finger_joint2"]
UR = [f"{name}_joint" for name in ("shoulder_pan", "shoulder_lift", "elbow", "wrist_1", "wrist_2", "wrist_3")]
SO101 = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
XS = ["waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate"]
FINGER = "fr3_finger_joint1"
KNUCKLE = "robotiq_85_left_knuckle_joint"
SIDES = ("left", "right")
VELOCITIES = {"vx", "vy", "vz", "wx", "wy", "wz"}


def robots():
    """By topic, what the drivers listen to, and by joint, the command that closes each gripper."""
    hand = {"franka_gripper/gripper_action": c.GripperController("GripperCommand", "fr3_finger_joint1", 0.04)}
    robotiq = {"robotiq_gripper_controller/gripper_cmd": c.GripperController("ParallelGripperCommand", KNUCKLE, 0.8)}
    aloha = {"mobile_base/cmd_vel": c.DiffDrive(0.3, stamped=False)}
    bimanual = {"cmd_vel": c.DiffDrive(0.25, stamped=False)}
    for side in SIDES:
        aloha[f"follower_{side}/commands/joint_group"] = c.Interbotix("arm", [f"{side}/{name}" for name in XS], 0.063)
        aloha[f"follower_{side}/commands/joint_single"] = c.Interbotix("gripper", [f"{side}/gripper"], 0.25)
        names = [f"{side}_{name}" for name in (*XS, "gripper")]
        bimanual[f"{side}_arm_controller/joint_trajectory"] = c.TrajectoryController(names)
    return {
        "franka_joint": (hand | {"fr3_arm_controller/joint_trajectory": c.TrajectoryController(FR3)}, {FINGER: 0}),
        "franka_cartesian": (hand | {"target_pose": c.Crisp()}, {FINGER: 0}),
        "ur5e": (
            robotiq | {"scaled_joint_trajectory_controller/joint_trajectory": c.UrTrajectoryController(UR)},
            {KNUCKLE: 0.7929},
        ),
        "ur5e_servo": (
            robotiq | {"servo_node/delta_twist_cmds": c.Servo(0.1, "base_link", (0.6, 0.3))},
            {KNUCKLE: 0.7929},
        ),
        "so101": ({"follower/forward_controller/commands": c.ForwardController(SO101)}, {"gripper": -0.03}),
        "widowx": (
            {
                "wx250s/commands/joint_group": c.Interbotix("arm", XS, 0.063),
                "wx250s/commands/joint_single": c.Interbotix("gripper", ["left_finger"], 0.005),
            },
            {"left_finger": 0.015},
        ),
        "widowx_cartesian": (
            {
                "wx250s/cartesian_motion_controller/target_frame": c.Fzi("wx250s/base_link", "wx250s/ee_gripper_link"),
                "wx250s/gripper_controller/joint_trajectory": c.TrajectoryController(["left_finger"]),
            },
            {"left_finger": 0.015},
        ),
        "mobile_aloha": (aloha, {f"{side}/gripper": 0.6197 for side in SIDES}),
        "isaac_franka": ({"joint_command": c.Isaac(PANDA)}, dict.fromkeys(PANDA[7:], 0)),
        "sim_arm": (
            {
                "arm_controller/joint_trajectory": c.TrajectoryController([f"joint{n}" for n in range(1, 8)]),
                "gripper_controller/joint_trajectory": c.TrajectoryController(["gripper"]),
                "eef_controller/twist": c.Servo(0.25, "base_link", (0.5, 1.5)),
            },
            {"gripper": 0},
        ),
        "sim_bimanual": (bimanual, {f"{side}_gripper": 0 for side in SIDES}),
    }


class CheckedRobot(StandInRobot):
    """Passes every command to its checker. `targets` has what the controllers last understood."""

    def __init__(self, graph, profile, checkers):
        middle = {name: ((joint.min or -1) + (joint.max or 1)) / 2 + 0.1 for name, joint in profile.joints.items()}
        super().__init__(graph, profile, positions=middle, position=c.TIP)
        self.home, self.targets, self.history, self._checkers = middle, {}, [], checkers
        graph.node.create_publisher(String, profile.description_topic, LATCHED).publish(
            String(data=c.description(profile))
        )
        assert set(checkers) == {output.topic for output in profile.outputs}
        for output in profile.outputs:
            checker = checkers[output.topic]
            if isinstance(checker, c.GripperController):
                c.GripperServer(graph.node, checker.type, output.topic, partial(self._take_goal, checker))
            else:
                graph.node.create_subscription(
                    interface(output.ros_type), output.topic, partial(self._take, output.topic), 100
                )

    def _take(self, topic, message, info):
        self._checkers[topic].check_publishers(
            self._node.get_publishers_info_by_topic(self._node.resolve_topic_name(topic))
        )
        # The time of sending, since a busy machine may be slow to deliver.
        self._note(self._checkers[topic].take(message, info["source_timestamp"]))

    def _take_goal(self, checker, goal):
        self.obey(targets := checker.take(goal, 0))
        self._note(targets)
        return True

    def _note(self, targets):
        self.targets |= targets
        self.history.append(targets)

    def wait_for(self, wanted):
        self._graph.wait_for(lambda: {n: self.targets.get(n) for n in wanted} == pytest.approx(wanted, abs=1e-4))


@contextmanager
def checked_robot(graph, name):
    checkers, closed = robots()[name]
    profile = patient(c.runnable(load_profile(name)))
    profile = profile.model_copy(update={"safety": profile.safety.model_copy(update={"blend_s": 0.1})})
    with ExitStack() as stack:
        for output in profile.outputs:
            if parameters := getattr(checkers[output.topic], "parameters", None):
                stack.enter_context(c.controller_node(graph, output.topic, parameters, interface(output.ros_type)))
        yield CheckedRobot(graph, profile, checkers), closed


def wanted_motion(robot, channels, sign):
    """Values for `channels`, each joint with a distance of its own, and what the controllers should then hold."""
    joints = [name for name in channels if name in robot.home]
    values = {name: robot.home[name] + sign * 0.005 * (place + 1) for place, name in enumerate(joints)}
    expected = dict(values)
    if BASE[0] in channels:
        values |= {"base.forward": sign * 0.05, "base.yaw": sign * -0.1}
        expected |= {"vx": sign * 0.05, "wz": sign * -0.1}
    if TWIST[0] in channels:
        values["eef.y"] = sign * 0.05
    return values, expected


def wait_for_motion(graph, robot, values, expected):
    robot.wait_for(expected)
    if speed := values.get("eef.y"):
        graph.wait_for(lambda: robot.targets.get("vy", 0) / speed > 0.5 or robot.targets.get("y", 0) / speed > 0.1)
        assert (robot.targets.get("x", c.TIP[0]), robot.targets.get("vx", 0)) == pytest.approx((c.TIP[0], 0), abs=1e-6)


def lead(graph, robot, values):
    """Plays each teleop device of the profile, with the grippers open unless the node asks for them closed."""
    profile = robot.profile

    def message_for(stream, grip):
        if stream.drives:
            message = interface(stream.ros_type)()
            twist = message.twist if isinstance(message, TwistStamped) else message
            if stream.drives == "base":
                twist.linear.x, twist.angular.z = values[BASE[0]], values[BASE[1]]
            else:
                twist.linear.y = values["eef.y"]
        else:
            grips = {name: getattr(gripper, grip) for name, gripper in profile.grippers.items()}
            positions = {name: (grips | values)[name] for name in stream.joints}
            positions |= {stroke.joint: getattr(stroke, grip) for stroke in stream.grippers.values()}
            names = [name.removeprefix(stream.prefix) for name in positions]
            message = JointState(name=names, position=list(positions.values()))
        return message

    def send(publisher, opened, closed):
        publisher.publish(closed if "Close the leader's" in graph.status else opened)

    for stream in profile.teleop.inputs:
        messages = [message_for(stream, grip) for grip in ("open", "closed")]
        graph.node.create_timer(0.04, partial(send, graph.publisher(type(messages[0]), stream.topic), *messages))


@pytest.mark.parametrize(
    ("name", "space"), [(name, space) for name in shipped_profiles() for space in load_profile(name).actions]
)
def test_commands_keep_to_the_controllers_rules(graph, monkeypatch, name, space):
    c.carry_goals(monkeypatch)
    with checked_robot(graph, name) as (robot, closed):
        profile, spec = robot.profile, spec_for(robot.profile, space, chunk_length=40)
        values, expected = wanted_motion(robot, spec.action_names, +1)
        row = [values.get(name, 0) / (spec.rate_hz if name in TWIST else 1) for name in spec.action_names]
        with running_node(graph, profile, ScriptedPolicy(spec, row)):
            robot.wait_until_connected([o for o in profile.outputs_for(spec.action_names) if not o.max_effort])
            graph.wait_for_status("Ready")
            assert not robot.history
            graph.wait_for(lambda: "policy" in graph.status or graph.call("start").success)
            wait_for_motion(graph, robot, values, expected | closed)
            first = next((targets for targets in robot.history if robot.home.keys() & targets), {})
            assert all(abs(value - robot.home.get(name, value)) < 0.01 for name, value in first.items())

            values, expected = wanted_motion(robot, profile.teleop_channels, -1)
            assert graph.call("takeover").success
            lead(graph, robot, values)
            opened = {name: gripper.open for name, gripper in profile.grippers.items()}
            wait_for_motion(graph, robot, values, expected | opened)
            # A joint may have been passing through its goal, and a stop would then brake beyond it.
            graph.spin_for(0.2)
            wait_for_motion(graph, robot, values, expected | opened)

            assert graph.call("stop").success
            robot.wait_for(expected | opened | dict.fromkeys(VELOCITIES & robot.targets.keys(), 0))
            graph.wait_for(lambda: (count := len(robot.history), graph.spin_for(0.1)) and count == len(robot.history))


@contextmanager
def recording(graph, path, command):
    """As `ros2 bag record`: the bytes of each of the command's topics that is published."""
    heard, kinds = [], {}
    for topic in (word for word in command.split() if word.startswith("/")):
        for publisher in graph.node.get_publishers_info_by_topic(topic)[:1]:
            kinds[topic] = publisher.topic_type
            qos = LATCHED if publisher.qos_profile.durability == LATCHED.durability else qos_profile_sensor_data
            keep = partial(lambda topic, data: heard.append((topic, time.time_ns(), data)), topic)
            graph.node.create_subscription(interface(kinds[topic]), topic, keep, qos, raw=True)
    graph.wait_for(lambda: {topic for topic, _, _ in heard} >= {t for t in kinds if not t.endswith("/commands")})
    yield
    with Writer(path, version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        connections = {topic: writer.add_connection(topic, kind, typestore=STORE) for topic, kind in kinds.items()}
        for topic, received_ns, data in heard:
            writer.write(connections[topic], received_ns, data)


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_demonstration_through_the_node_is_recorded_trained_on_and_replayed(graph, monkeypatch, tmp_path, name):
    c.carry_goals(monkeypatch)
    bag, policy = tmp_path / "bag", tmp_path / "policy"
    with checked_robot(graph, name) as (robot, _), running_node(graph, robot.profile, None) as node:
        values, expected = wanted_motion(robot, robot.profile.teleop_channels, +1)
        graph.wait_for_status("Ready")
        with recording(graph, bag, preflight._record_command(node.node, robot.profile, node._inputs)):
            lead(graph, robot, values)
            graph.wait_for(lambda: "teleop" in graph.status or graph.call("start").success)
            wait_for_motion(graph, robot, values, expected)
            graph.spin_for(0.4)
    report = finetune(bag, robot=name, steps=1, image_size=32, no_trim_idle=True, max_gap_s=5, output=policy)
    (space,) = (key.partition("/")[2] for key in report["data"])
    summary = run("replay", bag, robot=name, checkpoint=policy, plot=tmp_path / "plot.svg")
    assert list(summary["channels"]) == [channel for channel in robot.profile.actions[space] if channel]
    samples, _ = read_samples(bag, load_profile(name), space, trim_idle=False, max_gap_s=5)
    last = dict(zip(summary["channels"], samples[-1].rows[0], strict=True))
    joints = values.keys() & robot.home.keys()
    assert {joint: last[joint] for joint in joints} == pytest.approx({joint: values[joint] for joint in joints})
    for channel in values.keys() - joints:
        assert sum(sample.rows[0][list(last).index(channel)] for sample in samples) / values[channel] > 0
