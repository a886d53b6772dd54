"""Subscribes to the topics that a profile names, and passes their messages to the supervisor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from geometry_msgs.msg import PoseStamped
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image, JointState, Joy
from std_msgs.msg import Bool, String

from flower_vla_ros.control.causes import Code
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.command_topics import Stream, TeleopStream, named_positions, stamp_ns
from flower_vla_ros.robots.image_decoding import check_image, decode_image, decode_preview
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.schema import Button, JointStates
from flower_vla_ros.ros.emergency_stops import EmergencyStopTopics
from flower_vla_ros.ros.runtime import now, to_core_time
from flower_vla_ros.ros.subscriptions import MatchedSubscription, interface


def _readable_type(stream: TeleopStream) -> Any:
    """The stream's message type, checked now so that a wrong field does not end the node at the first message."""
    kind = interface(stream.ros_type)
    try:
        stream.read(kind())
    except (AttributeError, TypeError, ValueError) as error:
        raise FlowerError(
            f"Cannot read {stream.topic} by its `fields`: {error}. It has {kind.get_fields_and_field_types()}."
        ) from None
    return kind


class InputTopics:
    _watches_pictures = True

    def __init__(self, node: Node, supervisor: Supervisor, after_message: Callable[[], None] = lambda: None) -> None:
        self._node, self._supervisor, self._after_message = node, supervisor, after_message
        self._takeover_pressed, self._clock_ran = True, False
        profile, safety = supervisor.profile, supervisor.profile.safety
        self.subscriptions: list[MatchedSubscription] = []

        self.cameras: dict[str, MatchedSubscription] = {}
        self._states = [self.add(JointState, s.topic, partial(self._joints, s)) for s in profile.joint_states]
        if profile.end_effector and profile.end_effector.pose_topic:
            stream = Stream(type="PoseStamped", topic=profile.end_effector.pose_topic)
            self._states.append(self.add(PoseStamped, stream.topic, partial(self._pose, stream)))
        if not profile.urdf:
            self.add(String, profile.description_topic, lambda text: supervisor.set_urdf(text.data), latched=True)
        for teleop in profile.teleop.inputs:
            self.add(_readable_type(teleop), teleop.topic, partial(self._teleop, teleop))
        self._button(profile.teleop.button, self._takeover)
        self._button(safety.dead_man, lambda held: supervisor.on_dead_man(bool(held), now(node)))
        self._emergency = EmergencyStopTopics(supervisor)
        for index, button in enumerate(safety.emergency_stop):
            if subscription := self._button(button, partial(self._emergency.hear, index), latched=True):
                self._emergency.add(subscription)

    @property
    def sensors(self) -> list[MatchedSubscription]:
        return [*self.cameras.values(), *self._states]

    def select_cameras(self) -> None:
        """Subscribes to the cameras that the supervisor's policy needs, and to no others."""
        for subscription in self.cameras.values():
            subscription.close()
            self.subscriptions.remove(subscription)
        self.cameras = {}
        for role in self._supervisor.sensors.cameras:
            camera = self._supervisor.profile.cameras[role]
            kind, handle = CompressedImage if camera.is_compressed else Image, partial(self._image, role)
            self.cameras[role] = self.add(kind, camera.topic, handle, reliability=camera.reliability)

    def add(self, kind: Any, topic: str, handle: Callable[[Any], None], **options: Any) -> MatchedSubscription:
        def receive(message: Any) -> None:
            try:
                handle(message)
            except FlowerError as error:
                self._node.get_logger().warning(str(error), throttle_duration_sec=5)
            self._after_message()

        self.subscriptions.append(MatchedSubscription(self._node, kind, topic, receive, **options))
        return self.subscriptions[-1]

    def watch_graph(self) -> None:
        """Adapts to publishers that have come or gone, and reports what is wrong with them. Call it regularly."""
        for subscription in self.subscriptions:
            subscription.match()
        for role, subscription in self.cameras.items():
            if mismatch := subscription.mismatch():
                self._supervisor.sensors.cameras[role].reject(mismatch)
        self._emergency.watch_graph()
        # A clock that returns to zero after it has run is a rewind, which the supervisor handles.
        self._clock_ran = self._clock_ran or self._node.get_clock().now().nanoseconds > 0
        silent = "use_sim_time is set, but /clock is silent or still at 0. Run the simulator, or remove use_sim_time."
        self._supervisor.interlocks.block(Code.CLOCK_SILENT, None if self._clock_ran else silent)

    def _times(self, message: Any) -> tuple[int, Now]:
        """The message's stamp and the present, both on the supervisor's clock."""
        moment = now(self._node)
        self._supervisor.sync_clock(moment)
        return to_core_time(self._node, stamp_ns(message), moment.ros_ns), moment

    def _image(self, role: str, message: Any) -> None:
        camera, timeline = self._supervisor.profile.cameras[role], self._supervisor.sensors.cameras[role]
        try:
            check_image(message, camera)
        except FlowerError as error:
            timeline.reject(str(error))
            raise
        header_ns, moment = self._times(message)
        timeline.add(partial(decode_image, message, camera), header_ns, moment.ros_ns)
        if self._watches_pictures:
            self._supervisor.sensors.look_at(role, partial(decode_preview, message, camera), moment.ros_ns)

    def _joints(self, source: JointStates, message: Any) -> None:
        positions = named_positions(source.topic, source.prefix, message.name, message.position)
        self._supervisor.on_joints(positions, *self._times(message))

    def _pose(self, stream: Stream, message: Any) -> None:
        effector, timeline = self._supervisor.profile.end_effector, self._supervisor.sensors.pose
        if effector and message.header.frame_id not in ("", effector.frame):
            timeline.reject(
                f"{stream.topic} is in the frame {message.header.frame_id!r}, but end_effector.frame is "
                f"{effector.frame!r}. Make them the same."
            )
        else:
            header_ns, moment = self._times(message)
            timeline.add(Pose.from_values(stream.read(message)), header_ns, moment.ros_ns)

    def _teleop(self, stream: TeleopStream, message: Any) -> None:
        effector = self._supervisor.profile.end_effector
        frame = message.header.frame_id if stream.type in ("PoseStamped", "TwistStamped") else ""
        if effector and stream.drives != "base" and frame not in ("", effector.frame):
            raise FlowerError(
                f"{stream.topic} is in the frame {frame!r}, and is ignored. Send it in {effector.frame!r}."
            )
        self._supervisor.on_teleop(stream, stream.read(message), now(self._node))

    def _takeover(self, pressed: bool | None) -> None:
        was_pressed, self._takeover_pressed = self._takeover_pressed, bool(pressed)
        if pressed and not was_pressed:
            self._supervisor.take_over(now(self._node))
        elif pressed:
            # Some buttons never send a release. Others repeat while held, which must not end a stop.
            self._supervisor.on_push(now(self._node))

    def _button(
        self, button: Button | None, handle: Callable[[bool | None], None], **options: Any
    ) -> MatchedSubscription | None:
        def from_joy(message: Any) -> None:
            assert button
            assert button.index is not None
            if button.index >= len(message.buttons):
                handle(None)
                raise FlowerError(
                    f"{button.topic} has {len(message.buttons)} buttons, so there is no index {button.index}. "
                    "Correct the profile."
                )
            handle(bool(message.buttons[button.index]))

        if button is None:
            return None
        if button.index is None:
            return self.add(Bool, button.topic, lambda message: handle(message.data), **options)
        return self.add(Joy, button.topic, from_joy, **options)
