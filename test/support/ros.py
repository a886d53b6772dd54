"""The real node and a stand-in robot on real rclpy, both spun by the test's own thread."""

import itertools
import math
import os
import time
from array import array
from collections import defaultdict
from contextlib import closing, contextmanager

import cv2
import numpy as np
from geometry_msgs.msg import PoseStamped
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import String
from std_srvs.srv import Trigger
from support.robots import IdealRobot, with_noise

from flower_vla_ros.control.core import Core
from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.robots.channels import POSE
from flower_vla_ros.robots.command_topics import GOAL_TYPES
from flower_vla_ros.ros.lockstep.node import LockstepNode
from flower_vla_ros.ros.node import PolicyNode
from flower_vla_ros.ros.runtime import LATCHED, ros_context
from flower_vla_ros.ros.subscriptions import interface

PATIENCE_S = 90
_namespaces = (f"/test_{os.getpid()}_{index}" for index in itertools.count())


def image_message(rgb, compressed=False):
    if compressed:
        data = cv2.imencode(".png", rgb[..., ::-1])[1].tobytes()
        return CompressedImage(format="rgb8; png compressed bgr8", data=array("B", data))
    height, width, _ = rgb.shape
    return Image(height=height, width=width, encoding="rgb8", step=width * 3, data=array("B", rgb.tobytes()))


def patient(profile):
    """A profile that takes a busy test machine's pauses for no fault."""
    return profile.model_copy(update={"safety": profile.safety.model_copy(update={"max_input_age_s": 5.0})})


class Graph:
    """A test's view of the graph, in a namespace of its own."""

    def __init__(self, namespace=None):
        self.namespace = namespace or next(_namespaces)
        self.node = Node("test", namespace=self.namespace)
        self.executor = SingleThreadedExecutor()
        self.executor.add_node(self.node)
        self.heard, self._clients = defaultdict(list), {}
        self.listen(String, "flower_vla/status", LATCHED)

    @property
    def status(self):
        return self.heard["flower_vla/status"][-1].data if self.heard["flower_vla/status"] else ""

    @contextmanager
    def hosting(self, node):
        """Spins another node too, and destroys it at the end."""
        self.executor.add_node(node)
        try:
            yield node
        finally:
            self.executor.remove_node(node)
            node.destroy_node()

    def listen(self, kind, topic, qos=100):
        """The list that the topic's messages will be added to."""
        self.node.create_subscription(kind, topic, self.heard[topic].append, qos)
        return self.heard[topic]

    def publisher(self, kind, topic, qos=10):
        """Returned once someone subscribes."""
        publisher = self.node.create_publisher(kind, topic, qos)
        self.wait_for(publisher.get_subscription_count)
        return publisher

    def wait_for(self, condition, patience_s=PATIENCE_S):
        deadline = time.monotonic() + patience_s
        while not condition():
            assert time.monotonic() < deadline, f"Gave up waiting. The status is {self.status!r}"
            self.executor.spin_once(timeout_sec=0.01)

    def wait_for_status(self, text):
        self.wait_for(lambda: text in self.status)

    def spin_for(self, seconds):
        end = time.monotonic() + seconds
        self.wait_for(lambda: time.monotonic() > end)

    def call(self, service, give_up_s=math.inf):
        """The answer, or None after `give_up_s`."""
        # Clients are kept, since Fast DDS can deadlock in a server whose client is destroyed just as it answers it.
        if service not in self._clients:
            self._clients[service] = self.node.create_client(
                Trigger, service if "/" in service else f"flower_vla/{service}"
            )
        client = self._clients[service]
        self.wait_for(client.service_is_ready)
        answer, end = client.call_async(Trigger.Request()), time.monotonic() + give_up_s
        self.wait_for(lambda: answer.done() or time.monotonic() > end)
        return answer.result()

    def start(self):
        self.wait_for_status("Ready")
        answer = self.call("start")
        assert answer.success, answer.message


class StandInRobot(IdealRobot):
    """Publishes a profile's sensors and obeys its outputs. `graph.heard[topic]` has every command."""

    def __init__(self, graph, profile, rate_hz=30, qos=qos_profile_sensor_data, **start):
        super().__init__(profile, **start)
        self._graph, self._node, self._period_s = graph, graph.node, 1 / rate_hz
        random = np.random.default_rng(0)
        self.images = {role: random.integers(0, 256, (48, 64, 3), np.uint8) for role in profile.cameras}
        self.silent, self.frozen_stamp = set(), None
        self.noisy, self._random = True, random
        """Whether each frame has noise of its own, as a real camera's has."""
        self._cameras = {
            role: self._node.create_publisher(CompressedImage if camera.is_compressed else Image, camera.topic, qos)
            for role, camera in profile.cameras.items()
        }
        self._joints = [(s, self._node.create_publisher(JointState, s.topic, qos)) for s in profile.joint_states]
        pose_topic = profile.end_effector and profile.end_effector.pose_topic
        self._pose = pose_topic and self._node.create_publisher(PoseStamped, pose_topic, qos)
        for output in profile.outputs:
            if output.type not in GOAL_TYPES:
                self._node.create_subscription(interface(output.ros_type), output.topic, self._listener(output), 100)
        self.timer = self._node.create_timer(self._period_s, self.publish)

    def _listener(self, output):
        def listen(message):
            self._graph.heard[output.topic].append(message)
            self.obey(output.read(message))

        return listen

    def wait_until_connected(self, outputs):
        self._graph.wait_for(
            lambda: all(self._node.count_publishers(self._node.resolve_topic_name(o.topic)) for o in outputs)
        )

    def publish(self):
        self.advance(self._period_s)
        stamp = self.frozen_stamp or self._node.get_clock().now().to_msg()
        messages = []
        for source, publisher in self._joints:
            # In reverse, since nothing may depend on the order.
            names = [name for name in reversed(self.positions) if name.startswith(source.prefix)]
            names = [name for name in names if name not in self.silent]
            wire_names = [name.removeprefix(source.prefix) for name in names]
            messages.append((publisher, JointState(name=wire_names, position=[self.positions[n] for n in names])))
        if self._pose:
            pose, values = PoseStamped(), self.pose.values()
            p, q = pose.pose.position, pose.pose.orientation
            p.x, p.y, p.z, q.x, q.y, q.z, q.w = (values[name] for name in POSE)
            messages.append((self._pose, pose))
        for role, publisher in self._cameras.items():
            if role not in self.silent:
                rgb = with_noise(self.images[role], self._random) if self.noisy else self.images[role]
                messages.append((publisher, image_message(rgb, self.profile.cameras[role].is_compressed)))
        for publisher, message in messages:
            message.header.stamp = stamp
            publisher.publish(message)


@contextmanager
def ros_graph(namespace=None):
    with ros_context():
        graph = Graph(namespace)
        try:
            yield graph
        finally:
            graph.executor.shutdown()
            graph.node.destroy_node()


@contextmanager
def hosted_node(graph, core):
    """The ROS node of `core`, spun by the graph."""
    with closing((LockstepNode if core.parameters.lockstep else PolicyNode)(core)) as policy_node:
        graph.executor.add_node(policy_node.node)
        try:
            yield policy_node
        finally:
            graph.executor.remove_node(policy_node.node)


def new_core(graph, profile, **parameters):
    """In the graph's namespace, and with an instruction unless one is given."""
    return closing(Core(Parameters(**{"instruction": "go", "namespace": graph.namespace} | parameters), profile))


@contextmanager
def running_node(graph, profile, policy, **parameters):
    """The policy node, with its policy already set."""
    with new_core(graph, profile, **parameters) as core:
        core.supervisor.set_policy(policy)
        with hosted_node(graph, core) as policy_node:
            yield policy_node
