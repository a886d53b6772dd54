"""Asks other nodes questions without waiting for their answers."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rcl_interfaces.srv import GetParameters
from rclpy.node import Node
from rclpy.parameter import parameter_value_to_python

_RETRY_S = 1.0
_AT_ONCE = 6
"""A service keeps only its last ten requests."""


class Clients:
    """Keeps one client for each service, since destroying one can deadlock a Fast DDS server that answers it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._clients: dict[str, Any] = {}

    def get(self, kind: Any, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = self._node.create_client(kind, service)
        return self._clients[service]


class Question:
    """One request, which is sent again if it gets no answer."""

    def __init__(self, client: Any, request: Any, on_answer: Callable[[Any], None]) -> None:
        self._client, self._request, self._on_answer = client, request, on_answer
        self._pending: list[Any] = []
        self._asked_s = -math.inf

    def ask(self) -> None:
        """Call it until the answer comes. A slow answer to the first request still counts."""
        if time.monotonic() > self._asked_s + _RETRY_S and self._client.service_is_ready():
            if len(self._pending) > 1:
                self._client.remove_pending_request(self._pending.pop())
            self._asked_s = time.monotonic()
            self._pending.append(self._client.call_async(self._request))
            self._pending[-1].add_done_callback(self._answered)

    def withdraw(self) -> None:
        """Ignores the answers that are on their way."""
        for future in self._pending:
            if not future.done():
                self._client.remove_pending_request(future)
        self._pending, self._asked_s = [], -math.inf

    def _answered(self, future: Any) -> None:
        if future in self._pending:
            self.withdraw()
            self._on_answer(future.result())


class ParameterReader:
    """Each name gets its own request, because a node answers with nothing if it lacks any of the names."""

    def __init__(self, clients: Clients, node_name: str, names: Sequence[str], on_read: Callable[[], None]) -> None:
        self._client = clients.get(GetParameters, f"{node_name}/get_parameters")
        self._names, self._on_read = names, on_read
        self.values: dict[str, Any] | None = None
        """The parameters that the node has, once all the answers are in. Empty ones are left out."""
        self.read_s = -math.inf
        self._questions: dict[str, Question] = {}
        self.read_again()

    @property
    def is_offered(self) -> bool:
        return bool(self._client.service_is_ready())

    def read_again(self) -> None:
        """`values` stays as it is until the new ones are complete."""
        if not self._questions:
            self._found: dict[str, Any] = {}
            self._questions = {
                name: Question(self._client, GetParameters.Request(names=[name]), partial(self._note, name))
                for name in self._names
            }

    def poll(self) -> None:
        for question in list(self._questions.values())[:_AT_ONCE]:
            question.ask()

    def close(self) -> None:
        for question in self._questions.values():
            question.withdraw()

    def _note(self, name: str, answer: Any) -> None:
        del self._questions[name]
        if answer.values and (value := parameter_value_to_python(answer.values[0])) not in (None, "", []):
            self._found[name] = value
        if self._questions:
            self.poll()
        else:
            self.values, self.read_s = self._found, time.monotonic()
            self._on_read()
