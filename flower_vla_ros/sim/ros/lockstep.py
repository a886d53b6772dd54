"""The simulator's node in lockstep mode, in which it waits for the policy node's command at each step."""

import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from std_msgs.msg import String

from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.command_topics import Stream
from flower_vla_ros.ros.lockstep.messages import DONE_TOPIC, STEP_TOPIC, LockstepReply, LockstepRequest, decode, encode
from flower_vla_ros.sim.mujoco.world import STEP_NS
from flower_vla_ros.sim.ros.node import SimNode, SimSettings

_REPEAT_S = 0.25
_PATIENCE_S = 10


class LockstepSim(SimNode):
    """Steps on its own timer. A caller may cancel the timer, and call `offer`, `obey` and the world's `step` itself."""

    def __init__(self, settings: SimSettings, *arguments: Any, **options: Any) -> None:
        self._step: LockstepRequest | None = None
        self._done: LockstepReply | None = None
        self._heard: dict[str, tuple[Stream, Any]] = {}
        self._resets = self._owed_steps = 0
        super().__init__(settings.model_copy(update={"clock": True}), *arguments, **options)
        self._steps = self.create_publisher(String, STEP_TOPIC, 1)
        self.create_subscription(String, DONE_TOPIC, self._on_done, 1)

    def offer(self, frames: Mapping[str, Frame]) -> None:
        """Publishes the present moment, with these cameras."""
        self._step = LockstepRequest(
            time_ns=self._now_ns(), episode=self._resets, instruction=self.world.layout.instruction
        )
        self._frames = {role: cache(frame) for role, frame in frames.items()}
        self._done, self._offered_s = None, time.monotonic()
        self._send()

    def obey(self) -> bool:
        """Applies the step's command and returns True, if all of it has arrived. Call it until it does."""
        if self._done and (messages := self._messages_of(self._done)) is not None:
            for stream, message in messages:
                super()._receive(stream, message)
            self._heard.clear()
            return True
        # Discovery takes time, so either side's first messages may have had no listener.
        if time.monotonic() > self._sent_s + _REPEAT_S:
            self._send()
        return False

    def _messages_of(self, done: LockstepReply) -> list[tuple[Stream, Any]] | None:
        """Not every command type has a stamp, so a message belongs to the step if it carries the step's values."""
        found, channels = [], set[str]()
        for stream, message in self._heard.values():
            values = stream.read(message)
            if values and values.items() <= done.command.items():
                found.append((stream, message))
                channels.update(values)
        return found if len(channels) == len(done.command) else None

    def _send(self) -> None:
        assert self._step
        stamp = self._stamp()
        self._publish_clock(stamp)
        self._publish_state(stamp)
        for role, frame in self._frames.items():
            self._show(role, frame, stamp)
        self._steps.publish(encode(self._step))
        self._sent_s = time.monotonic()

    def _on_done(self, text: Any) -> None:
        try:
            done = decode(LockstepReply, text)
        except FlowerError as error:
            self.get_logger().error(str(error), throttle_duration_sec=1)
            return
        if self._step and done.time_ns == self._step.time_ns:
            self._done = done

    def _receive(self, stream: Stream, message: Any) -> None:
        try:
            stream.read(message)
        except FlowerError:
            super()._receive(stream, message)  # Which says why it is ignored.
        else:
            self._heard[stream.topic] = stream, message

    def _announce_episode(self) -> None:
        """Abandons the current step. The next one carries the new episode and its instruction."""
        self._resets += 1
        if self._step:
            self._step, self._owed_steps = None, 0
            self.world.time_ns += STEP_NS

    def _tick(self) -> None:
        """Advances one physics step per call, as the free-running node does, so that the real-time factor also
        applies."""
        if self._step and not self._owed_steps:
            if not self.obey():
                self._complain()
                return
            assert self._done
            self._owed_steps = max(round(self._done.period_ns / STEP_NS), 1)
        if self._owed_steps:
            self._owed_steps -= 1
            self.world.step()
            self._film(self._stamp())
            self._keep_score()
        if not self._owed_steps:
            self.offer(self._photographs())

    def _complain(self) -> None:
        if time.monotonic() < self._offered_s + _PATIENCE_S:
            return
        if not self._steps.get_subscription_count():
            cause = "Nothing subscribes to lockstep/step. Start the policy node in this namespace, with lockstep:=true."
        elif self._done:
            cause = "The policy node's command has not arrived on this robot's topics. Check its profile's outputs."
        else:
            return
        self.get_logger().warning(f"Waiting in lockstep. {cause}", throttle_duration_sec=_PATIENCE_S)
