"""Starts the node and the simulator, watches them over ROS 2, and makes a GIF of what happened."""

import itertools
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image as Picture
from PIL import ImageDraw, ImageFont
from rclpy.node import Node
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, String

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.parameters import DEMO_NAMESPACE, NODE_NAME
from flower_vla_ros.processes import child
from flower_vla_ros.robots.images import decode_image
from flower_vla_ros.robots.parts import Camera
from flower_vla_ros.ros.runtime import LATCHED, interruption, ros_context, spin

_FRAME_MS = 100
_CAPTION_PX = 32
_VIEWS = {
    "overview": "overview_camera/image_raw",
    "primary": "primary_camera/image_raw",
    "wrist": "wrist_camera/image_raw",
}


def unused_path(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())


class Audience(Node):
    def __init__(self, episodes: int, done: threading.Event, say: Callable[[str], None]) -> None:
        super().__init__("audience", namespace=DEMO_NAMESPACE)
        self._episodes, self._done, self._say = episodes, done, say
        self.successes: list[bool] = []
        self.frames: list[tuple[dict[str, Any], str]] = []
        self.fault = ""
        self._latest: dict[str, Any] = {}
        self._instruction, self._running = "", False
        self._solved: bool | None = None
        for name, topic in _VIEWS.items():
            self.create_subscription(Image, topic, partial(self._on_image, name), 2)
        self.create_subscription(String, f"{NODE_NAME}/status", self._on_status, LATCHED)
        self.create_subscription(String, f"{NODE_NAME}/instruction", self._on_instruction, LATCHED)
        self.create_subscription(Bool, "sim/success", self._on_success, LATCHED)

    def _on_image(self, name: str, message: Any) -> None:
        self._latest[name] = message
        if name == "overview" and self._running and len(self._latest) == len(_VIEWS):
            self.frames.append((dict(self._latest), self._instruction + (" - done" if self._solved else "")))

    def _on_instruction(self, message: Any) -> None:
        self._instruction = message.data

    def _on_status(self, message: Any) -> None:
        stopped = message.data.startswith("stopped")
        if stopped and (self._running or "failed" in message.data):
            self.fault = message.data
            self._done.set()
        self._running = not stopped
        self._say(message.data if stopped else f"Episode {len(self.successes) + 1}: {self._instruction}")

    def _on_success(self, message: Any) -> None:
        """False begins an episode."""
        if not message.data and self._solved is not None:
            self.successes.append(self._solved)
            if len(self.successes) == self._episodes:
                self._done.set()
        self._solved = message.data


def run_demo(settings: Mapping[str, object], episodes: int, gif: Path) -> list[bool]:
    """Whether each episode succeeded."""
    if not gif.parent.is_dir():
        raise FlowerError(f"The folder of {gif} does not exist. Create it, or choose another --gif.")
    # On simulation time a slow machine only makes the demonstration slower.
    arguments = ["run", "use_sim_time:=true", *(f"{name}:={value}" for name, value in settings.items())]
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True, markup=False, highlight=False)
    console.print("A small policy, trained for this simulator only, drives it through ROS 2 topics.")
    with ros_context(), interruption() as done, tempfile.TemporaryFile() as log:
        try:
            with Progress(*columns, console=console, transient=True) as progress, child(arguments, done, log):
                task = progress.add_task("Starting the node")

                def say(text: str) -> None:
                    if text.startswith("Episode") and text != progress.tasks[0].description:
                        console.print(text)
                    progress.update(task, description=text)

                audience = Audience(episodes, done, say)
                spin(audience, done)
                audience.destroy_node()
                if audience.fault or not audience.frames:
                    raise FlowerError(f"The demonstration ended early. {audience.fault}")
        except FlowerError:
            log.seek(0)
            sys.stderr.buffer.write(log.read())
            raise
    first, *rest = itertools.starmap(_compose, audience.frames)
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=_FRAME_MS, loop=0)
    return audience.successes


def _compose(messages: Mapping[str, Any], caption: str) -> Picture.Image:
    """The overview, with the robot's two cameras beside it and the instruction below."""
    overview, *views = (Picture.fromarray(decode_image(messages[n], Camera(topic=t))) for n, t in _VIEWS.items())
    inset = (overview.width // 2, overview.height // 2)
    sheet = Picture.new("RGB", (overview.width + inset[0], overview.height + _CAPTION_PX), "white")
    sheet.paste(overview)
    for row, view in enumerate(views):
        sheet.paste(view.resize(inset), (overview.width, row * inset[1]))
    ImageDraw.Draw(sheet).text((8, overview.height + 5), caption, "black", ImageFont.load_default(18))
    return sheet.quantize(method=Picture.Quantize.FASTOCTREE)
