"""Node and simulator as two processes, under random faults. `--soak-minutes 30` is the long version."""

import random
import signal
import time
from collections import Counter, deque
from functools import partial
from pathlib import Path

from geometry_msgs.msg import Twist
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import String
from support.processes import module

from flower_vla_ros.robots.channels import BASE
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.robots.robot_model import RobotModel
from flower_vla_ros.ros.subscriptions import interface
from flower_vla_ros.sim.tasks import TASKS

PROFILE = load_profile("sim_bimanual")
ROUNDING = 1e-9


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
        self.commands, self._last, self._states = 0, None, deque(maxlen=100)
        graph.node.create_subscription(
            JointState, "joint_states", lambda state: self._states.append(state), qos_profile_sensor_data
        )
        graph.node.create_subscription(JointState, "flower_vla/commands", self._check_speed, 100)
        for output in PROFILE.outputs:
            graph.node.create_subscription(interface(output.ros_type), output.topic, partial(self._check, output), 100)

    def _check(self, output, message):
        self.commands += output is PROFILE.outputs[0]
        for name, value in output.read(message).items():
            low, high = self.ranges[name]
            assert low - ROUNDING <= value <= high + ROUNDING, name

    def _check_speed(self, command):
        """A joint's target goes on from the last one or, after a start or a reset, from where the joint was seen."""
        last, self._last = self._last, command
        for name in self.speeds.keys() & set(command.name) & set(last.name if last else ()):
            stride = self.speeds[name] * PROFILE.period_s + ROUNDING
            # The mirror's queue is short, so commands may be missing in between.
            strides = 1 + (stamp_ns(command) - stamp_ns(last)) // (PROFILE.period_s * 1e9)
            target = position(command, name)
            assert abs(target - position(last, name)) <= strides * stride or any(
                abs(target - position(state, name)) <= stride for state in self._states if name in state.name
            ), name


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


def test_random_faults_break_no_limit_hang_nothing_and_leak_no_memory(graph, request):
    seconds, chance, audit = 60 * request.config.getoption("soak_minutes"), random.Random(0), Audit(graph)
    simulator = ["sim", "--width", "128", "--height", "96", "--camera-rate-hz", "10"]
    policy = ["run", "robot:=sim_bimanual", "checkpoint:=demo", f"namespace:={graph.namespace}"]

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
        module("flower_vla_ros", *simulator, "--ros-args", "-r", f"__ns:={graph.namespace}") as sim,
        module("flower_vla_ros", *policy) as node,
    ):
        resume()
        provoke, done, memory, began = faults(graph, sim, node, chance), Counter(), [], time.monotonic()
        # The first round touches every code path once, and so is no measure of growth.
        while len(memory) < 2 or time.monotonic() - began < seconds:
            for name in chance.sample(sorted(provoke), len(provoke)):
                provoke[name]()
                resume()
                done[name] += 1
            memory.append((own_mib(node), own_mib(sim)))
    print(f"{done.total()} faults, {audit.commands} commands; MiB of node and simulator: {memory[0]} to {memory[-1]}")
    for sizes in zip(*memory, strict=True):
        assert max(sizes) <= 1.05 * sizes[0]
