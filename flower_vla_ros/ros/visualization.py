"""Publishes what the policy sees and plans, for RViz or Foxglove. A message is built only if someone subscribes."""

from array import array

from geometry_msgs.msg import Point, Pose, PoseArray, Quaternion
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.publisher import Publisher
from sensor_msgs.msg import Image
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from flower_vla_ros.control.planned_path import planned_path
from flower_vla_ros.control.scheduler import Request
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.policy import ActionChunk, Policy
from flower_vla_ros.robots.channels import POSE
from flower_vla_ros.ros.runtime import report_publisher, to_stamp


class Visualization:
    def __init__(self, node: Node, supervisor: Supervisor) -> None:
        self._node, self._supervisor = node, supervisor
        self._chunk = report_publisher(node, JointTrajectory, "~/action_chunk", 10)
        self._path = report_publisher(node, PoseArray, "~/planned_path", 1)
        self._views: dict[str, Publisher] = {}

    def select_cameras(self) -> None:
        """Adds a publisher for each of the policy's cameras. Old ones stay, as the worker may still be using them."""
        policy = self._supervisor.policy
        for role in policy.spec.cameras if policy else ():
            if role not in self._views:
                self._views[role] = report_publisher(self._node, Image, f"~/model_input/{role}", 1)

    def show_chunk(self, chunk: ActionChunk, stamp_ns: int) -> None:
        if self._chunk.get_subscription_count() and (mapping := self._supervisor.mapping):
            message = JointTrajectory(joint_names=list(chunk.names))
            message.header.stamp = to_stamp(self._node, stamp_ns)
            message.points = [
                JointTrajectoryPoint(positions=row, time_from_start=Duration(nanoseconds=k * mapping.step_ns).to_msg())
                for k, row in enumerate(chunk.actions.tolist(), start=1)
            ]
            self._chunk.publish(message)

    def show_plan(self, stamp_ns: int) -> None:
        if self._path.get_subscription_count():
            message = PoseArray()
            message.header.stamp = to_stamp(self._node, stamp_ns)
            message.header.frame_id, poses = planned_path(self._supervisor)
            for pose in poses:
                x, y, z, qx, qy, qz, qw = map(pose.values().get, POSE)
                message.poses.append(
                    Pose(position=Point(x=x, y=y, z=z), orientation=Quaternion(x=qx, y=qy, z=qz, w=qw))
                )
            self._path.publish(message)

    def show_inputs(self, policy: Policy, request: Request) -> None:
        """Runs on the worker's thread, since it decodes and resizes frames."""
        for role, frames in request.snapshot.frames.items():
            if (publisher := self._views.get(role)) and publisher.get_subscription_count():
                pixels = policy.model_view(request.snapshot.pixels(frames[-1]), role)
                height, width, _ = pixels.shape
                # Assigning bytes would check every element.
                data = array("B", pixels.tobytes())
                message = Image(height=height, width=width, encoding="rgb8", step=width * 3, data=data)
                message.header.stamp = to_stamp(self._node, request.snapshot.stamp_ns)
                publisher.publish(message)
