"""The ASGI application, which uvicorn or Ray Serve hosts."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Policy, PolicyRequest, PolicySpec
from flower_vla_ros.remote.codec import pack, unpack
from flower_vla_ros.remote.protocol import CHECK_KEY, REFUSAL_KEY, Metadata
from flower_vla_ros.serving.access import Gate, RefusedError
from flower_vla_ros.serving.batching import Answer, Batcher
from flower_vla_ros.serving.metrics import Metrics
from flower_vla_ros.serving.openpi_adapters import translate
from flower_vla_ros.serving.openvla_adapter import read_act
from flower_vla_ros.serving.settings import ServerSettings
from flower_vla_ros.serving.warm_up import Hosted

_CLOSED_ON_ERROR = 1011


def build_app(hosted: Hosted, settings: ServerSettings) -> Starlette:
    """Builds the application. It returns only when the policy has been warmed up."""
    service = _Service(hosted, settings)
    routes = [
        WebSocketRoute("/", service.converse),
        Route("/act", service.act, methods=["POST"]),
        Route("/healthz", service.health),
        Route("/metrics", service.metrics),
    ]
    cors = Middleware(CORSMiddleware, allow_origins=settings.origins, allow_methods=["POST"], allow_headers=["*"])
    return Starlette(routes=routes, middleware=[cors] if settings.origins else [])


class _Service:
    def __init__(self, hosted: Hosted, settings: ServerSettings) -> None:
        self._hosted, self._settings, self._spec = hosted, settings, hosted.policy.spec
        self._metrics, self._gate = Metrics(), Gate(settings)
        self._metrics.connections.set_function(lambda: self._gate.connections)
        self._batcher = Batcher(settings, self._metrics)
        # On the thread that will predict, since thread pools and GPU library handles belong to one.
        self._batcher.thread.submit(hosted.warm_up, settings.instruction).result()
        metadata = Metadata.of(self._spec, settings.max_message_bytes)
        self._greeting = pack(metadata.message())

    async def health(self, _: Request) -> Response:
        return PlainTextResponse("OK\n")

    async def metrics(self, request: Request) -> Response:
        try:
            self._gate.check(request)
        except FlowerError as error:
            return self._refusal(error)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def act(self, request: Request) -> Response:
        try:
            with self._gate.admitted(request):
                body = await self._body(request)
                began, stats = time.perf_counter(), self._settings.load_options.get("stats")
                act = await asyncio.to_thread(read_act, body, self._hosted.policy, stats)
                gone = asyncio.ensure_future(request.receive())
                try:
                    answer = await _unless_gone(self._answer(act.policy, act.request, began), gone)
                finally:
                    gone.cancel()
                return JSONResponse(act.reply(answer.actions))
        except FlowerError as error:
            return self._refusal(error)
        except ClientDisconnect:
            return self._refusal(RefusedError(499, "The client has left."))

    async def converse(self, socket: WebSocket) -> None:
        # OSError is how an ASGI server reports a send to a client that has left.
        with suppress(WebSocketDisconnect, ClientDisconnect, OSError):
            try:
                with self._gate.admitted(socket):
                    await socket.accept()
                    await socket.send_bytes(self._greeting)
                    await self._exchange(socket)
            except FlowerError as error:
                await socket.send_denial_response(self._refusal(error))

    async def _exchange(self, socket: WebSocket) -> None:
        timing: dict[str, float] = {}
        incoming = asyncio.ensure_future(socket.receive())
        try:
            while (message := await incoming)["type"] == "websocket.receive":
                began = time.perf_counter()
                incoming = asyncio.ensure_future(socket.receive())
                await socket.send_bytes(await self._reply(message.get("bytes"), incoming, began, timing))
                timing["prev_total_ms"] = (time.perf_counter() - began) * 1e3
        except FlowerError as error:
            self._count(error)
            if not _has_left(incoming):
                await socket.send_text(_printable(error))
                await socket.close(_CLOSED_ON_ERROR)
        finally:
            incoming.cancel()

    async def _reply(
        self, data: bytes | None, incoming: "asyncio.Future[Message]", began: float, timing: dict[str, float]
    ) -> bytes:
        if data is None:
            raise FlowerError("The message is text. Send one binary msgpack map, as openpi does.")
        self._check_size(len(data))
        if (message := unpack(data)).keys() == {CHECK_KEY}:
            return pack({REFUSAL_KEY: self._refusal_of(message[CHECK_KEY])})
        query, convert = translate(message, self._spec, instruction=self._settings.instruction)
        answer = await _unless_gone(self._answer(self._hosted.policy, query, began), incoming)
        timings = {
            "policy_timing": {"infer_ms": answer.inference_s * 1e3},
            "server_timing": {"infer_ms": (time.perf_counter() - began) * 1e3, **timing},
        }
        return pack({"actions": convert(answer.actions), **timings})

    def _refusal_of(self, instruction: Any) -> str | None:
        try:
            self._hosted.policy.check_instruction(instruction)
        except FlowerError as error:
            return _printable(error)
        return None

    async def _answer(self, policy: Policy, query: PolicyRequest, began: float) -> Answer:
        # Frames of one size share a batch and a CUDA graph, and a large one costs the inference thread nothing.
        if _needs_resizing(query, policy.spec):
            query = await asyncio.to_thread(query.resized, policy.spec)
        answer = await self._batcher.answer(policy, query)
        self._metrics.requests.labels(200).inc()
        self._metrics.latency.observe(time.perf_counter() - began)
        return answer

    async def _body(self, request: Request) -> bytes:
        async def read() -> bytes:
            body = bytearray()
            async for part in request.stream():
                body += part
                self._check_size(len(body))
            return bytes(body)

        timeout_s = self._settings.read_timeout_s
        try:
            return await asyncio.wait_for(read(), timeout_s)
        except asyncio.TimeoutError:
            raise RefusedError(408, f"The body did not arrive within {timeout_s:g} s. Send it at once.") from None

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_message_bytes):
            raise RefusedError(413, f"The message is over the limit of {limit} bytes. Send smaller images.")

    def _count(self, error: FlowerError) -> int:
        status = error.status if isinstance(error, RefusedError) else 400
        self._metrics.requests.labels(status).inc()
        return status

    def _refusal(self, error: FlowerError) -> Response:
        return PlainTextResponse(_printable(error) + "\n", self._count(error))


def _needs_resizing(query: PolicyRequest, spec: PolicySpec) -> bool:
    images = query.observation.images
    return any(one.resize and images[one.camera].shape[-3:-1] != (one.height, one.width) for one in spec.preprocessing)


def _printable(error: FlowerError) -> str:
    """The error as text that can be sent. It may quote the request, and JSON can hold unpaired surrogates."""
    return str(error).encode(errors="replace").decode()[:2000]


def _has_left(incoming: "asyncio.Future[Message]") -> bool:
    return incoming.done() and incoming.result()["type"].endswith(".disconnect")


async def _unless_gone(work: Coroutine[Any, Any, Answer], incoming: "asyncio.Future[Message]") -> Answer:
    """Awaits `work`, but cancels it if the client disconnects, so that its request takes no place in a batch."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait((task, incoming), return_when=asyncio.FIRST_COMPLETED)
        if _has_left(incoming) and not task.done():
            raise RefusedError(499, "The client has left.")
        answer = await task
        if _has_left(incoming):
            raise ClientDisconnect
        return answer
    finally:
        task.cancel()
