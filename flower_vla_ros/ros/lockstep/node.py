"""The policy node for a simulator that waits for each command.

Messages on different topics arrive in any order. So no sensor message reaches the supervisor until all of a simulator
step's have arrived. They are then handled in the same order as in a direct evaluation, which gives the same result.
"""

from collections.abc import Callable
from typing import Any

from rclpy.clock import JumpThreshold
from rclpy.duration import Duration
from std_msgs.msg import String

from flower_vla_ros.control.causes import SHUT_DOWN, Code, StopCause
from flower_vla_ros.control.core import Core
from flower_vla_ros.control.supervisor import Step
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.ros.inputs import InputTopics
from flower_vla_ros.ros.lockstep.messages import DONE_TOPIC, STEP_TOPIC, LockstepReply, LockstepRequest, decode, encode
from flower_vla_ros.ros.node import PolicyNode
from flower_vla_ros.ros.runtime import now
from flower_vla_ros.ros.subscriptions import MatchedSubscription

_ANY_CHANGE = JumpThreshold(min_forward=Duration(nanoseconds=1), min_backward=Duration(nanoseconds=-1))


class _HeldInputs(InputTopics):
    """Keeps back the last message of each sensor until `read_sensors` is called."""

    _watches_pictures = False  # Each picture is rendered for its step, and an evaluation may blank it on purpose.

    def __init__(self, *arguments: Any) -> None:
        self._handlers: dict[MatchedSubscription, Callable[[Any], None]] = {}
        super().__init__(*arguments)

    def add(self, kind: Any, topic: str, handle: Callable[[Any], None], **options: Any) -> MatchedSubscription:
        subscription: MatchedSubscription = super().add(
            kind, topic, lambda message: None if subscription in self.sensors else handle(message), **options
        )
        self._handlers[subscription] = handle
        return subscription

    def read_sensors(self) -> None:
        for sensor in self.sensors:
            try:
                self._handlers[sensor](sensor.last)
            except FlowerError as error:
                self._node.get_logger().warning(str(error), throttle_duration_sec=5)


class LockstepNode(PolicyNode):
    _input_topics = _HeldInputs
    _inputs: _HeldInputs

    def __init__(self, core: Core) -> None:
        self._announced: LockstepRequest | None = None
        """The simulator's latest request."""
        self._current: LockstepRequest | None = None
        """The latest request whose sensor messages have been given to the supervisor."""
        self._reply: LockstepReply | None = None
        """The reply to the current request, once there is one."""
        self._stalled_at: LockstepRequest | None = None
        self._owes_reply = False
        """True from a start until the reply that follows the next stop."""
        self.error: BaseException | None = None
        """What the last prediction raised."""
        super().__init__(core)
        self._inputs.add(String, STEP_TOPIC, self._on_request, reliability="reliable")
        self._replies = self.node.create_publisher(String, DONE_TOPIC, 1)
        self._clock_watch = self.node.get_clock().create_jump_callback(
            _ANY_CHANGE, post_callback=lambda _: self._wake.trigger()
        )

    @property
    def predicting(self) -> bool:
        return self.supervisor.inference.pauses_simulation

    def close(self, cause: StopCause = SHUT_DOWN) -> None:
        if not self._closed:
            self._clock_watch.unregister()
        super().close(cause)

    def _on_request(self, text: Any) -> None:
        self._announced = decode(LockstepRequest, text)
        if self._announced != self._current:
            return
        # The simulator repeats a request until it has the reply.
        self._send_reply()
        if not (self._reply or self._missing()) and self.supervisor.sensors.problem(self._announced.time_ns):
            # ~/reset has emptied the buffers, and the simulator will not advance until it has a reply.
            self.supervisor.sensors.clear()
            self._inputs.read_sensors()

    def _on_tick(self) -> None:
        """The simulator's requests take the place of the command timer."""

    def _on_event(self) -> None:
        if self.supervisor.is_loading:
            self._step_and_show(tick=False)
        elif not self.predicting:
            if self._announced and self._announced != self._current and not self._missing():
                self._begin(self._announced)
            if self._current and not self._reply:
                self._answer(self._current)
        self._status.publish_handover()

    def _is_stopping(self) -> bool:
        return self._owes_reply and self.supervisor.authority == "stopped"

    def _missing(self) -> str | None:
        """Which of the messages for the simulator's latest request have not arrived."""
        if not (request := self._announced):
            topic = self.node.resolve_topic_name(STEP_TOPIC)
            return f"Nothing arrives on {topic}. Start the simulator in lockstep, or remove lockstep:=true."
        stamps = {"/clock": now(self.node).ros_ns} | {one.topic: stamp_ns(one.last) for one in self._inputs.sensors}
        if late := [topic for topic, stamp in stamps.items() if stamp != request.time_ns]:
            time_s = request.time_ns / 1e9
            return f"The step at {time_s:.3f} s lacks {', '.join(late)}. Publish each, stamped with the step's time."
        return None

    def _begin(self, request: LockstepRequest) -> None:
        last, supervisor = self._current, self.supervisor
        self._current, self._reply = request, None
        if last and (request.episode != last.episode or request.time_ns < last.time_ns):
            supervisor.reset(now(self.node))
            # The scene's reset has already ended all motion, so the holds are not sent.
            list(supervisor.remaining_holds())
            # A chunk from the last episode is dropped now, so that it can't delay this one's first prediction.
            self._step_and_show(tick=False)
        if request.instruction != (last.instruction if last else "") and not self._core.parameters.instruction:
            supervisor.set_instruction(request.instruction)
        self._inputs.read_sensors()
        if not last:
            self._watch_graph()

    def _answer(self, request: LockstepRequest) -> None:
        """A stop is answered up to its hold. After that there is no reply, so the simulator waits for a start."""
        step = self._step_and_show(tick=True)
        if step.paused or not self._owes_reply:
            return
        self._owes_reply = self.supervisor.authority != "stopped" or self.supervisor.is_slowing
        period_ns = round(self.supervisor.profile.period_s * 1e9)
        self._reply = LockstepReply(time_ns=request.time_ns, period_ns=period_ns, command=step.command or {})
        self._diagnostics.count_tick(request.time_ns if step.command else None)
        self._send_reply()

    def _step_and_show(self, *, tick: bool) -> Step:
        moment = now(self.node)
        step = self._step(moment, tick=tick)
        self._owes_reply |= step.started_from is not None
        if step.answer:
            self.error = step.answer.result if isinstance(step.answer.result, BaseException) else None
        self._show(step, moment)
        return step

    def _send_reply(self) -> None:
        if reply := self._reply:
            if reply.command:
                self._send(reply.command)
            dry_run = self._core.parameters.dry_run
            self._replies.publish(encode(reply.model_copy(update={"command": {}}) if dry_run else reply))

    def _watch_graph(self) -> None:
        # This comes first, because the status shows the first problem, and a missing simulator explains the others.
        self.supervisor.interlocks.block(Code.LOCKSTEP, None if self._current else self._missing())
        super()._watch_graph()

    def _report(self) -> None:
        stalled = self._current and self._announced == self._stalled_at != self._current
        if stalled and (missing := self._missing()):
            self.node.get_logger().warning(missing, throttle_duration_sec=5)
        self._stalled_at = self._announced
        super()._report()
