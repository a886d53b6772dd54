"""Tracks the one prediction that may be in flight, and notices when predictions fail or hang."""

from dataclasses import dataclass
from typing import Protocol

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.scheduler import Request
from flower_vla_ros.policy import ActionChunk, Policy

_RETRY_NS = 10**9


@dataclass(frozen=True)
class Answer:
    request: Request
    result: ActionChunk | BaseException
    seconds: float = 0.0
    """How long decoding and predicting took."""


class Predictor(Protocol):
    """Runs predictions. It is given a new request only after the last answer has been collected."""

    @property
    def is_alive(self) -> bool:
        return True

    def submit(self, policy: Policy, request: Request) -> None: ...

    def collect(self) -> Answer | None:
        """Returns the answer once it is ready, without waiting for it."""
        ...


class InlinePredictor(Predictor):
    """Predicts on the caller's thread, and lets the policy's exceptions through."""

    _answer: Answer | None = None

    def submit(self, policy: Policy, request: Request) -> None:
        self._answer = Answer(request, request.run(policy))

    def collect(self) -> Answer | None:
        answer, self._answer = self._answer, None
        return answer


@dataclass
class _InFlight:
    request: Request
    generation: int | None
    submitted_ns: int
    answer: Answer | None = None
    policy_replaced: bool = False


class Inference:
    def __init__(self, predictor: Predictor, timeout_s: float, simulated_delay_s: float | None = None) -> None:
        """With `simulated_delay_s`, ROS time stands still during a prediction, which then counts as that long."""
        self._predictor, self._timeout_s = predictor, timeout_s
        self._delay_ns = None if simulated_delay_s is None else round(simulated_delay_s * 1e9)
        self._in_flight: _InFlight | None = None
        self._failure: StopCause | None = None
        self._failed_ns = 0

    @property
    def request(self) -> Request | None:
        """The request in flight."""
        return self._in_flight.request if self._in_flight else None

    @property
    def pauses_simulation(self) -> bool:
        """Whether a prediction is running that the simulation has to wait for."""
        simulated = self._delay_ns is not None
        return simulated and self._in_flight is not None and self._poll() is None and self._predictor.is_alive

    def submit(self, policy: Policy, request: Request, generation: int | None, now: Now) -> None:
        """`generation` is the state machine's, or None for a trial prediction, which is never played."""
        self._in_flight = _InFlight(request, generation, now.steady_ns)
        self._predictor.submit(policy, request)

    def collect(self, generation: int, now: Now) -> tuple[Answer | None, bool]:
        """The answer if it has arrived, and whether it was requested in this generation and so may be played."""
        flight, answer = self._in_flight, self._poll()
        if not (flight and answer):
            return None, False
        playable = flight.generation == generation
        delay_ns = self._delay_ns if playable and isinstance(answer.result, ActionChunk) else None
        if delay_ns and now.ros_ns < flight.request.snapshot.stamp_ns + delay_ns:
            return None, False
        self._in_flight = None
        return (None, False) if flight.policy_replaced else (answer, playable)

    def set_failure(self, cause: StopCause, now: Now) -> None:
        self._failure, self._failed_ns = cause, now.steady_ns

    def clear_failure(self) -> None:
        self._failure = None

    def forget_policy(self) -> None:
        """Ignores the last policy's failure, and its answer if one is still to come."""
        self._failure = None
        if self._in_flight:
            self._in_flight.policy_replaced = True

    def is_trial_due(self, now: Now) -> bool:
        """After a failure, a trial prediction once a second finds out when its cause has gone."""
        return self._failure is not None and now.steady_ns >= self._failed_ns + _RETRY_NS

    def problem(self, now: Now) -> StopCause | None:
        if not self._predictor.is_alive:
            return StopCause(Code.WORKER_DIED, "The inference worker has died. Restart the node.")
        waited_ns = now.steady_ns - self._in_flight.submitted_ns if self._in_flight else 0
        # A simulation that waits for each prediction can wait for any length of time.
        if self._delay_ns is None and waited_ns > self._timeout_s * 1e9:
            message = (
                f"Inference has hung for over {self._timeout_s:g} s. Restart the node, or raise inference_timeout_s."
            )
            return StopCause(Code.INFERENCE_HUNG, message)
        return self._failure

    def _poll(self) -> Answer | None:
        if flight := self._in_flight:
            flight.answer = flight.answer or self._predictor.collect()
        return flight.answer if flight else None
