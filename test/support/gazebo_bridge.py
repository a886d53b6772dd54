"""Stands in for ros_gz_bridge's `parameter_bridge`, which is in no registry.

It runs on the Python that has gz.transport, and takes only keys and pairs of types that the genuine one has.
"""

import os
import signal
from array import array
from pathlib import Path

import rclpy
import yaml
from builtin_interfaces.msg import Time
from geometry_msgs.msg import PoseStamped
from gz.msgs11 import clock_pb2, image_pb2, joint_trajectory_pb2, model_pb2, pose_pb2
from gz.transport14 import Node as GazeboNode
from rclpy.signals import SignalHandlerOptions
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Header
from trajectory_msgs.msg import JointTrajectory


def header(message):
    frame = next((entry.value[0] for entry in message.header.data if entry.key == "frame_id"), "")
    return Header(stamp=Time(sec=message.header.stamp.sec, nanosec=message.header.stamp.nsec), frame_id=frame)


def clock(message):
    return Clock(clock=Time(sec=message.sim.sec, nanosec=message.sim.nsec))


def image(message):
    encoding = {image_pb2.RGB_INT8: "rgb8"}[message.pixel_format_type]
    size = {"width": message.width, "height": message.height, "step": message.step}
    return Image(header=header(message), encoding=encoding, data=array("B", message.data), **size)


def joint_state(message):
    state, axes = JointState(header=header(message)), [joint.axis1 for joint in message.joint]
    state.name = [joint.name for joint in message.joint]
    state.position = array("d", [axis.position for axis in axes])
    state.velocity = array("d", [axis.velocity for axis in axes])
    state.effort = array("d", [axis.force for axis in axes])
    return state


def pose(message):
    stamped = PoseStamped(header=header(message))
    for part, axes in (("position", "xyz"), ("orientation", "xyzw")):
        for axis in axes:
            setattr(getattr(stamped.pose, part), axis, getattr(getattr(message, part), axis))
    return stamped


def trajectory(message):
    converted = joint_trajectory_pb2.JointTrajectory(joint_names=message.joint_names)
    for point in message.points:
        time = {"sec": point.time_from_start.sec, "nsec": point.time_from_start.nanosec}
        converted.points.add(positions=point.positions, velocities=point.velocities, time_from_start=time)
    return converted


CONVERSIONS = {
    ("rosgraph_msgs/msg/Clock", "gz.msgs.Clock", "GZ_TO_ROS"): (Clock, clock_pb2.Clock, clock),
    ("sensor_msgs/msg/Image", "gz.msgs.Image", "GZ_TO_ROS"): (Image, image_pb2.Image, image),
    ("sensor_msgs/msg/JointState", "gz.msgs.Model", "GZ_TO_ROS"): (JointState, model_pb2.Model, joint_state),
    ("geometry_msgs/msg/PoseStamped", "gz.msgs.Pose", "GZ_TO_ROS"): (PoseStamped, pose_pb2.Pose, pose),
    ("trajectory_msgs/msg/JointTrajectory", "gz.msgs.JointTrajectory", "ROS_TO_GZ"): (
        JointTrajectory,
        joint_trajectory_pb2.JointTrajectory,
        trajectory,
    ),
}


def connect(
    ros,
    gazebo,
    *,
    ros_type_name,
    gz_type_name,
    direction,
    topic_name=None,
    ros_topic_name=None,
    gz_topic_name=None,
    lazy=False,
    publisher_queue=10,
    subscriber_queue=10,
):
    assert not (topic_name and (ros_topic_name or gz_topic_name))
    ros_topic, gz_topic = topic_name or ros_topic_name or gz_topic_name, topic_name or gz_topic_name or ros_topic_name
    ros_type, gz_type, convert = CONVERSIONS[ros_type_name, gz_type_name, direction]
    if direction == "ROS_TO_GZ":
        sender = gazebo.advertise(gz_topic, gz_type)
        ros.create_subscription(ros_type, ros_topic, lambda message: sender.publish(convert(message)), subscriber_queue)
        return
    publisher = ros.create_publisher(ros_type, ros_topic, publisher_queue)

    def subscribe():
        if not lazy or publisher.get_subscription_count():
            heartbeat.cancel()
            gazebo.subscribe(gz_type, gz_topic, lambda message: publisher.publish(convert(message)))

    heartbeat = ros.create_timer(0.5, subscribe)


if __name__ == "__main__":
    # gz.transport's threads would call into an interpreter that is shutting down.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    ros_node, gazebo_node = rclpy.create_node("ros_gz_bridge"), GazeboNode()
    for entry in yaml.safe_load(Path(ros_node.declare_parameter("config_file", "").value).read_text()):
        connect(ros_node, gazebo_node, **entry)
    while True:
        rclpy.spin_once(ros_node, timeout_sec=0.2)
