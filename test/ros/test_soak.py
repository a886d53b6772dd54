"""Node and simulator as two processes, under random faults. `--soak-minutes 30` is the long version."""

import math
import random
import signal
import time
from array import array
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml
from geometry_msgs.msg import Twist, Vector3
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Bool, String
from support.processes import module

from flower_vla_ros.common.environment import CONFIG
from flower_vla_ros.robots.channels import BASE
from flower_vla_ros.robots.command_topics import read_mirror, stamp_ns
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.robots.robot_model import RobotModel
from flower_vla_ros.ros.runtime import LATCHED
from flower_vla_ros.ros.subscriptions import interface
from flower_vla_ros.sim.tasks import TASKS

PROFILE = load_profile("sim_bimanual")
ROUNDING = 1e-9
CANNOT_WAIT = ("new scene", "frozen simulator", "frozen node", "rival joint states", "rival commands", "emergency stop")
LEFT_ARM, BASE_OUTPUT = PROFILE.outputs[0], PROFILE.outputs[2]
RELAYED = {camera.topic: Image for camera in PROFILE.cameras.values()} | {LEFT_ARM.topic: interface(LEFT_ARM.ros_type)}


def own_mib(process):
    """Without mapped files, whose pages the kernel may drop, and so hide a leak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(int(status.partition(key)[2].split()[0]) for key in ("RssAnon:", "VmSwap:")) / 1024


class Audit:
    """Checks each command as it comes, and keeps none."""

    def __init__(self, graph):
        body = RobotModel(
            PROFILE, PROFILE.action_channels("bimanual_nav"), TASKS["bimanual-pick"].robot.urdf.read_text()
        )
        self.ranges = {name: (limits.lower, limits.upper) for name, limits in body.limits.items()}
        self.ranges |= {name: (gripper.closed, gripper.open) for name, gripper in PROFILE.grippers.items()}
        for name, rates in zip(BASE, (PROFILE.base.forward, PROFILE.base.yaw), strict=True):
            self.ranges[name] = (-rates.max_velocity, rates.max_velocity)
        self.speeds = {name: limits.rates.max_velocity for name, limits in body.limits.items()}
        self.accelerations = {name: limits.rates.acceleration for name, limits in body.limits.items()}
        self.accelerations |= dict(
            zip(BASE, (PROFILE.base.forward.acceleration, PROFILE.base.yaw.acceleration), strict=True)
        )
        self.accelerations_checked, self._velocities = 0, {}
        self.halted, self.may_halt = False, False
        graph.node.create_subscription(String, "flower_vla/status", self._on_status, LATCHED)
        self.commands, self._last, self._states = 0, None, deque(maxlen=100)
        graph.node.create_subscription(
            JointState, "joint_states", lambda state: self._states.append(state), qos_profile_sensor_data
        )
        graph.node.create_subscription(JointState, "flower_vla/commands", self._check_speed, 100)
        for output in PROFILE.outputs:
            graph.node.create_subscription(interface(output.ros_type), output.topic, partial(self._check, output), 100)

    def _on_status(self, status):
        """A busy machine can make the joint states stale, and a lost policy can push an arm aside."""
        self.may_halt |= status.data.startswith("stopped: Joint") and "short of its command" not in status.data

    def measured(self, name):
        return next(position(state, name) for state in reversed(self._states) if len(state.name) > 1)

    def _check(self, output, message):
        self.commands += output is PROFILE.outputs[0]
        for name, value in output.read(message).items():
            low, high = self.ranges[name]
            assert low - ROUNDING <= value <= high + ROUNDING, name

    def _check_speed(self, command):
        """A joint's target goes on from the last one or, after a start or a reset, from where the joint was seen."""
        last, self._last = self._last, command
        self._check_acceleration(last, command)
        for name in self.speeds.keys() & set(command.name) & set(last.name if last else ()):
            stride = self.speeds[name] * PROFILE.period_s + ROUNDING
            # The mirror's queue is short, so commands may be missing in between.
            strides = 1 + (stamp_ns(command) - stamp_ns(last)) // (PROFILE.period_s * 1e9)
            target = position(command, name)
            assert abs(target - position(last, name)) <= strides * stride or any(
                abs(target - position(state, name)) <= stride for state in self._states if name in state.name
            ), name

    def _check_acceleration(self, last, command):
        """Only a fault that can't wait may end a motion at once."""
        before, self._velocities = self._velocities, {}
        elapsed_s = (stamp_ns(command) - stamp_ns(last)) / 1e9 if last else 0
        if self.may_halt or not 0 < elapsed_s < 1.5 * PROFILE.period_s:
            return
        values, earlier = read_mirror(command), read_mirror(last)
        for name in self.accelerations.keys() & values.keys() & earlier.keys():
            stride = values[name] - earlier[name]
            velocity = values[name] if name in BASE else stride / min(elapsed_s, PROFILE.period_s)
            if name in BASE or before.get(name):
                change = abs(velocity - before.get(name, velocity))
                too_sudden = change > self.accelerations[name] * PROFILE.period_s + 1e-6
                assert not (too_sudden and velocity), name
                self.halted |= too_sudden
                self.accelerations_checked += 1
            # The first step from rest counts as a whole period, however soon it follows a hold.
            if name in BASE or before.get(name) != 0 or not velocity:
                self._velocities[name] = velocity


class Relay:
    """Passes on the simulator's pictures and the left arm's commands. `spoil` may change a message, or drop it."""

    def __init__(self, graph):
        self.spoil = {}
        for topic, kind in RELAYED.items():
            source, sink = (f"sim/{topic}", topic) if kind is Image else (topic, f"sim/{topic}")
            publisher = graph.node.create_publisher(kind, sink, 2)
            graph.node.create_subscription(kind, source, partial(self._pass_on, topic, publisher), 2)

    def _pass_on(self, topic, publisher, message):
        if message := self.spoil.get(topic, lambda same: same)(message):
            publisher.publish(message)

    @contextmanager
    def spoiling(self, topics, spoil):
        self.spoil = dict.fromkeys(topics, spoil)
        yield
        self.spoil = {}


def position(message, name):
    return message.position[message.name.index(name)]


def faults(graph, sim, node, chance):
    topics = {String: "flower_vla/instruction", Image: PROFILE.cameras["wrist"].topic, JointState: "joint_states"}
    send = {kind: graph.publisher(kind, topic).publish for kind, topic in topics.items()}
    stick = graph.publisher(Twist, "teleop/cmd_vel")

    def instruct():
        send[String](String(data=f"pick up the {chance.choice(['red', 'green', 'blue'])} cube"))

    def freeze(process):
        process.send_signal(signal.SIGSTOP)
        try:
            graph.spin_for(chance.uniform(0.1, 1.5))
        finally:
            process.send_signal(signal.SIGCONT)

    def unknown_word():
        send[String](String(data="defenestrate the cube"))
        graph.wait_for_status("defenestrate")
        instruct()

    def push():
        twist = Twist()
        twist.angular.z = chance.uniform(-50, 50)
        stick.publish(twist)
        graph.spin_for(0.2)

    return {
        "instruction": instruct,
        "unknown word": unknown_word,
        "stop": partial(graph.call, "stop"),
        "reset": partial(graph.call, "reset"),
        "new scene": partial(graph.call, "sim/reset"),
        "takeover": partial(graph.call, "takeover"),
        "wild push": push,
        "frozen simulator": partial(freeze, sim),
        "frozen node": partial(freeze, node),
        "short image": lambda: send[Image](Image(height=480, width=640, encoding="rgb8", step=1920, data=[0] * 9)),
        "NaN joint": lambda: send[JointState](JointState(name=["right_elbow"], position=[float("nan")])),
    }


def faults_of_others(graph, relay, audit, emergency_stop):
    """Sensors that lie, a controller that doesn't obey, and others that command. Each must be named in the status."""
    cameras = [camera.topic for camera in PROFILE.cameras.values()]
    states, stick = graph.publisher(JointState, "joint_states"), graph.publisher(Twist, "teleop/cmd_vel")
    leader, rival = graph.publisher(JointState, "teleop/left_arm"), graph.publisher(Twist, BASE_OUTPUT.topic)

    def repeat(action, until):
        graph.wait_for(lambda: (action(), graph.spin_for(0.1), until())[-1])

    def says(text):
        return lambda: text in graph.status

    def take_over():
        repeat(partial(graph.call, "takeover", 3), says("teleop:"))

    def rival_states():
        def publish():
            message = JointState(name=["right_elbow"], position=[-3.0])
            message.header.stamp = graph.node.get_clock().now().to_msg()
            states.publish(message)

        repeat(publish, says("two publishers"))

    def black():
        with relay.spoiling(cameras[:1], lambda image: painted(image, 0)):
            graph.wait_for_status("black picture")

    def frozen():
        def turn_and_stop():
            """The pictures don't stop a person, who here makes sure that they should have changed."""
            take_over()
            for _ in range(20):
                stick.publish(Twist(angular=Vector3(z=0.3)))
                graph.spin_for(0.1)
            graph.call("stop")

        with relay.spoiling(cameras, lambda image: painted(image, 100)):
            repeat(turn_and_stop, says("is frozen"))

    def ahead():
        def stamp_ahead(image):
            image.header.stamp = Time(nanoseconds=stamp_ns(image) + 300_000_000).to_msg()
            return image

        with relay.spoiling(cameras, stamp_ahead):
            graph.spin_for(1)

    def dead_controller():
        with relay.spoiling([LEFT_ARM.topic], lambda _: None):
            take_over()
            waist = audit.measured("left_waist")
            goal = JointState(name=["left_waist"], position=[waist - math.copysign(0.6, waist)])
            repeat(partial(leader.publish, goal), says("short of its command"))
            repeat(lambda: None, lambda: (count := audit.commands, graph.spin_for(0.3)) and count == audit.commands)

    def press():
        emergency_stop.publish(Bool(data=True))
        graph.wait_for_status("emergency stop")
        emergency_stop.publish(Bool(data=False))

    return {
        "rival joint states": rival_states,
        "black picture": black,
        "frozen pictures": frozen,
        "stamps ahead": ahead,
        "dead controller": dead_controller,
        "rival commands": lambda: repeat(lambda: rival.publish(Twist()), says("also publishes commands")),
        "emergency stop": press,
    }


def painted(image, level):
    image.data = array("B", [level]) * len(image.data)
    return image


def test_random_faults_break_no_limit_hang_nothing_and_leak_no_memory(graph, request, tmp_path):
    seconds, chance, audit = 60 * request.config.getoption("soak_minutes"), random.Random(0), Audit(graph)
    simulator = ["sim", "--width", "128", "--height", "96", "--camera-rate-hz", "10"]
    simulator += ["--ros-args", *(word for topic in RELAYED for word in ("-r", f"{topic}:=sim/{topic}"))]
    profile = yaml.safe_load((CONFIG / "robots/sim_bimanual.yaml").read_text())
    profile["safety"]["emergency_stop"] = "emergency_stop"
    (robot := tmp_path / "sim_bimanual.yaml").write_text(yaml.safe_dump(profile, sort_keys=False))
    relay, emergency_stop = Relay(graph), graph.node.create_publisher(Bool, "emergency_stop", LATCHED)
    emergency_stop.publish(Bool(data=False))
    policy = ["run", f"robot:={robot}", "checkpoint:=demo", f"namespace:={graph.namespace}"]

    def resume():
        def commanding():
            graph.heard["flower_vla/status"][:-1] = []
            # A frozen node may wake to a lost port, and then a call is lost with it.
            if not ((answer := graph.call("start", give_up_s=3)) and answer.success):
                graph.spin_for(0.1)
            return audit.commands > wanted and graph.status.startswith("policy")

        wanted = audit.commands + chance.randint(10, 50)
        graph.wait_for(commanding)

    with (
        module("flower_vla_ros", *simulator, "-r", f"__ns:={graph.namespace}") as sim,
        module("flower_vla_ros", *policy) as node,
    ):
        resume()
        provoke = faults(graph, sim, node, chance) | faults_of_others(graph, relay, audit, emergency_stop)
        done, memory, began = Counter(), [], time.monotonic()
        # The first round touches every code path once, and so is no measure of growth.
        while len(memory) < 2 or time.monotonic() - began < seconds:
            for name in chance.sample(sorted(provoke), len(provoke)):
                audit.halted, audit.may_halt = False, name in CANNOT_WAIT
                provoke[name]()
                resume()
                assert audit.may_halt or not audit.halted, f"{name} ended a motion without braking."
                done[name] += 1
            memory.append((own_mib(node), own_mib(sim)))
    print(f"{done.total()} faults, {audit.commands} commands; MiB of node and simulator: {memory[0]} to {memory[-1]}")
    assert audit.accelerations_checked > audit.commands
    for sizes in zip(*memory, strict=True):
        assert max(sizes) <= 1.05 * sizes[0]
