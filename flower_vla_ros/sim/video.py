"""Writes the frames of an episode as a video or a GIF."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image as Pillow

from flower_vla_ros.common.atomic_write import atomic
from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Image

FILM_RATE_HZ = 10
OVERVIEW_SIZE = (480, 360)
_SIGNATURE = b"Rendered by flower-vla"


@dataclass(frozen=True)
class VideoFrame:
    overview: Frame
    cameras: Sequence[Frame]
    caption: str

    def draw(self) -> Image:
        """The cameras in a column beside the overview, and the caption below."""
        overview = self.overview()
        height, width, _ = overview.shape
        # Video codecs need even sides.
        views = cv2.resize(
            np.vstack([camera() for camera in self.cameras]), (width // len(self.cameras) // 2 * 2, height)
        )
        picture = np.pad(np.hstack([overview, views]), ((0, 36), (0, 0), (0, 0)), constant_values=24)
        font = cv2.FONT_HERSHEY_SIMPLEX
        scale = min(0.6, (picture.shape[1] - 24) / max(cv2.getTextSize(self.caption, font, 1, 1)[0][0], 1))
        cv2.putText(picture, self.caption, (12, height + 24), font, scale, (255,) * 3, 1, cv2.LINE_AA)
        return picture.astype(np.uint8)


def write_video(path: Path, film: Sequence[VideoFrame]) -> None:
    video, codec = cv2.VideoWriter(), cv2.VideoWriter.fourcc(*"mp4v")
    with atomic(path) as scratch:
        for moment in film:
            frame = cv2.cvtColor(moment.draw(), cv2.COLOR_RGB2BGR)
            if not (video.isOpened() or video.open(str(scratch), codec, FILM_RATE_HZ, frame.shape[1::-1])):
                raise FlowerError(f"OpenCV cannot write {path} as MPEG-4. Install opencv-python-headless with pip.")
            video.write(frame)
        video.release()


def check_gif_path(path: Path) -> None:
    """Refuses a path at which there is any file other than a GIF that the simulator wrote."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(2048):
                raise FlowerError(f"{path} exists, and is not a GIF that the simulator wrote. Give another name.")


def write_gif(path: Path, film: Sequence[VideoFrame]) -> None:
    check_gif_path(path)
    # One palette for all frames keeps the colours from flickering, and the file small.
    samples = np.vstack([moment.draw() for moment in film[:: len(film) // 8 + 1]])
    palette = Pillow.fromarray(samples[::2, ::2]).quantize(255, Pillow.Quantize.MAXCOVERAGE, kmeans=200)
    frames = (Pillow.fromarray(moment.draw()).quantize(palette=palette, dither=Pillow.Dither.NONE) for moment in film)
    with atomic(path) as scratch:
        options = {"duration": 1000 // FILM_RATE_HZ, "loop": 0, "comment": _SIGNATURE}
        next(frames).save(scratch, "GIF", save_all=True, append_images=frames, **options)
