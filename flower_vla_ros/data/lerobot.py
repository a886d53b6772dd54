"""Reads a LeRobot data set, v2 or v3, through the `data_set` section of a robot profile."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from json import loads
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from flower_vla_ros.common.config_files import read_json, validate
from flower_vla_ros.common.limits import MAX_IMAGE_SIDE
from flower_vla_ros.control.sensor_buffer import SensorBuffer
from flower_vla_ros.data.action_labels import Commands, Times, Track
from flower_vla_ros.data.episodes import Arrival, Episode, RecordedFrame, Span
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, Image
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.channels import TWIST
from flower_vla_ros.robots.image_decoding import check_size, decode_image, turned
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.schema import Camera, Column

INFO = "meta/info.json"
_START_NS = 10**9
"""The time of an episode's first frame. A stamp of 0 would mean none."""


class _Feature(BaseModel):
    dtype: str
    shape: tuple[int, ...] = (1,)
    names: Any = None

    @property
    def labels(self) -> list[str]:
        """The names of the feature's columns.

        Data sets store them as a list, a list of lists, or a mapping to lists or indices.
        """
        names = self.names or []
        if isinstance(names, dict):
            names = list(names.values() if all(isinstance(group, list) for group in names.values()) else names)
        flat = [str(name) for group in names for name in (group if isinstance(group, list) else [group])]
        return flat if (len(flat),) == self.shape else []


class _Info(BaseModel):
    codebase_version: str = Field(pattern=r"^v[23]\.\d+$")
    fps: float = Field(gt=0, le=1000)
    chunks_size: int = Field(1000, gt=0)
    data_path: str
    video_path: str | None = None
    features: dict[str, _Feature]


@dataclass(frozen=True)
class _Files:
    """The files that hold one episode."""

    data: Path
    videos: Mapping[str, tuple[Path, float]]
    """By feature: the file, and the episode's start in it, in seconds."""


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except FlowerError:
        raise
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException, av.FFmpegError) as error:
        raise FlowerError(
            f"Cannot read {path}: {type(error).__name__}: {error}. Download it again (a git clone needs `git lfs "
            "pull`), or leave its episodes out with --exclude."
        ) from None


class LeRobotDataSet:
    description = None
    unmarked_s = 0.0

    def __init__(self, path: Path, profile: Profile) -> None:
        self.path, self._profile = path, profile
        self._info = validate(_Info, read_json(path / INFO), path / INFO)
        columns = profile.data_set
        if not columns.actions:
            raise FlowerError(
                f"{path} is a LeRobot data set, and profile {profile.name} has no data_set.actions to say which "
                f"column is which channel. Add data_set to it. The data set has {self._inventory()}."
            )
        self._actions = self._places("actions", columns.actions, "action")
        self._state = self._places("state", columns.state, "observation.state")
        self.channels = frozenset(columns.actions)
        with _readable(path / "meta"):
            self._tasks, self._files = self._v3() if self._info.codebase_version.startswith("v3") else self._v2()
        self.numbers = list(self._files)

    def arrivals(self, episode: Episode, mapping: ActionMap) -> Iterator[Arrival]:
        profile, files = self._profile, self._files[episode.number]
        if missing := [name for name in self._needed_joints(mapping) if name not in self._state]:
            raise FlowerError(
                f"The state needs {missing}, which data_set.state of profile {profile.name} lacks. Add them, or "
                f"train with --no-state. The data set has {self._inventory()}."
            )
        with _readable(files.data):
            table = self._table(episode.number, self._state)
            times, state = self._times(table), self._values(table, self._state, profile.data_set.state)
        cameras = {role: self._frames(episode.number, role, times) for role in mapping.spec.cameras}
        for row, time_ns in enumerate(times.tolist()):
            positions = {name: float(state[name][row]) if name in state else 0.0 for name in profile.measured_joints}
            frames = {role: next(frames) for role, frames in cameras.items()}
            yield time_ns, partial(_add, positions, frames, time_ns)

    def _needed_joints(self, mapping: ActionMap) -> list[str]:
        strokes, spec = self._profile.strokes, mapping.spec
        channels = self._profile.action_channels(spec.action_space)
        names = [dimension.name if spec.robot else channels[dimension.column] for dimension in spec.state]
        return [strokes[name].joint if name in strokes else name for name in names if name]

    def _v2(self) -> tuple[dict[int, str], dict[int, _Files]]:
        def lines(name: str) -> list[Any]:
            text = (self.path / "meta" / name).read_text(encoding="utf-8-sig")
            return [loads(line) for line in text.split("\n") if line.strip()]

        files = {}
        for number in sorted(row["episode_index"] for row in lines("episodes.jsonl")):
            place = {"episode_chunk": number // self._info.chunks_size, "episode_index": number}
            videos = {key: (self._file(self._info.video_path, video_key=key, **place), 0.0) for key in self._videos()}
            files[number] = _Files(self._file(self._info.data_path, **place), videos)
        return {row["task_index"]: row["task"] for row in lines("tasks.jsonl")}, files

    def _v3(self) -> tuple[dict[int, str], dict[int, _Files]]:
        def file(template: str | None, row: Mapping[str, Any], stem: str, **more: str) -> Path:
            return self._file(template, **{key: row[f"{stem}/{key}"] for key in ("chunk_index", "file_index")}, **more)

        tasks = pq.read_table(self.path / "meta/tasks.parquet").to_pydict()
        numbers = tasks.pop("task_index")
        # The text is a pandas index, with or without a name.
        texts: list[str] = tasks.get("task") or next(iter(tasks.values()), [])
        files = {}
        for part in sorted((self.path / "meta/episodes").rglob("*.parquet")):
            wanted = [name for name in pq.read_schema(part).names if not name.startswith("stats/")]
            for row in pq.read_table(part, columns=wanted).to_pylist():
                videos = {
                    key: (
                        file(self._info.video_path, row, f"videos/{key}", video_key=key),
                        row[f"videos/{key}/from_timestamp"],
                    )
                    for key in self._videos()
                }
                files[row["episode_index"]] = _Files(file(self._info.data_path, row, "data"), videos)
        return dict(zip(numbers, texts, strict=True)), files

    def _videos(self) -> list[str]:
        return [key for key, feature in self._info.features.items() if feature.dtype == "video"]

    def _file(self, template: str | None, **fields: object) -> Path:
        name = Path((template or "").format(**fields))
        if name.is_absolute() or ".." in name.parts:
            raise FlowerError(f"{self.path / INFO} points to {name}, outside the data set. Make its paths relative.")
        return self.path / name

    def _inventory(self) -> str:
        features = self._info.features.items()
        return "; ".join(f"{key} {feature.labels or list(feature.shape)}" for key, feature in features)

    def _places(self, section: str, columns: Mapping[str, Column], usual: str) -> dict[str, tuple[str, int]]:
        """Finds each column's feature and index.

        A column is written as `NAME` (in the usual feature), `FEATURE:NAME` or `FEATURE:INDEX`.
        """
        places: dict[str, tuple[str, int]] = {}
        for key, feature in self._info.features.items():
            if len(feature.shape) == 1 and feature.dtype != "string":
                for place, label in [
                    *((place, place) for place in range(feature.shape[0])),
                    *enumerate(feature.labels),
                ]:
                    places |= dict.fromkeys([f"{key}:{label}", *[str(label)] * (key == usual)], (key, place))
        for channel, column in columns.items():
            if column.name not in places:
                raise FlowerError(
                    f"data_set.{section}.{channel} names {column.name!r}, which {self.path} lacks. Write a name of "
                    f"{usual}, FEATURE:NAME or FEATURE:PLACE, from {self._inventory()}."
                )
        return {channel: places[column.name] for channel, column in columns.items()}

    def _table(self, number: int, places: Mapping[str, tuple[str, int]]) -> Any:
        columns = {"timestamp", "task_index", *(key for key, _ in places.values())}
        return pq.read_table(self._files[number].data, columns=list(columns), filters=[("episode_index", "=", number)])

    def _times(self, table: Any) -> Times:
        # Stamps are float32, which can put a command on the wrong side of a step's edge.
        frames = np.round(table["timestamp"].to_numpy().astype(np.float64) * self._info.fps)
        return _START_NS + np.ceil(frames * 1e9 / self._info.fps).astype(np.int64)

    def _values(
        self, table: Any, places: Mapping[str, tuple[str, int]], columns: Mapping[str, Column]
    ) -> dict[str, Floats]:
        features = {key: np.array(table[key].to_pylist(), np.float64) for key in {key for key, _ in places.values()}}
        return {
            name: features[key].reshape(len(table), -1)[:, place] * columns[name].scale + columns[name].offset
            for name, (key, place) in places.items()
        }

    def episode(self, number: int) -> Episode:
        fps = self._info.fps
        with _readable(self._files[number].data):
            table = self._table(number, self._actions)
            times, tracks = self._times(table), {}
            for name, values in self._values(table, self._actions, self._profile.data_set.actions).items():
                if (finite := np.isfinite(values)).any():
                    tracks[name] = Track(times[finite], values[finite] * (fps if name in TWIST else 1))
            edges, spans, row = [*times.tolist(), int(times[-1] + 1e9 / fps)], [], 0
            for task, rows in groupby(table["task_index"].to_pylist()):
                first, row = row, row + len(list(rows))
                spans.append(Span(edges[first], edges[row], self._tasks[task]))
        return Episode(number, tuple(spans), Commands(tracks))

    def _frames(self, number: int, role: str, times: Times) -> Iterator[Callable[[], Image]]:
        files, key = self._files[number], self._profile.data_set.cameras.get(role)
        cameras = [key for key, feature in self._info.features.items() if feature.dtype in ("video", "image")]
        if key not in cameras:
            raise FlowerError(
                f"data_set.cameras.{role} of profile {self._profile.name} is {key!r}. Set it to one of {cameras}, "
                "or leave the camera out with --camera."
            )
        camera = self._profile.cameras[role]
        if key in files.videos:
            path, start_s = files.videos[key]
            yield from _video_frames(path, start_s + (times - _START_NS) / 1e9, 0.5 / self._info.fps, camera)
            return
        camera = camera.model_copy(update={"topic": key, "encoding": None})
        with _readable(files.data):
            for image in pq.read_table(files.data, columns=[key], filters=[("episode_index", "=", number)])[key]:
                yield partial(decode_image, SimpleNamespace(format="png", data=image["bytes"].as_py()), camera)


def _video_frames(path: Path, times_s: Floats, tolerance_s: float, camera: Camera) -> Iterator[Callable[[], Image]]:
    def pixels(frame: Any) -> Image:
        return turned(frame.to_ndarray(format="rgb24"), camera)

    # Given a name instead of a file, FFmpeg would follow URLs and playlists.
    options = {"protocol_whitelist": "none", "max_pixels": str(MAX_IMAGE_SIDE**2)}
    with _readable(path), path.open("rb") as file, av.open(file, "r", options=options) as video:
        stream = video.streams.video[0]
        check_size(stream.width, stream.height, path)
        stream.codec_context.options["max_pixels"] = options["max_pixels"]  # A later frame may be larger.
        video.seek(int(times_s[0] / float(stream.time_base or 1)), stream=stream)
        frames = video.decode(stream)
        for time_s in times_s:
            frame = next((frame for frame in frames if frame.time > time_s - tolerance_s), None)
            if frame is None or frame.time > time_s + tolerance_s:
                raise ValueError(f"it has no frame at {time_s:.3f} s")
            yield partial(pixels, frame)


def _add(
    positions: dict[str, float], frames: Mapping[str, Callable[[], Image]], time_ns: int, inputs: SensorBuffer
) -> None:
    inputs.clear_monitors()  # A data set has one state for each frame, and no publishers that could disagree.
    inputs.add_joints(positions, time_ns, time_ns)
    for role, decode in frames.items():
        inputs.cameras[role].add(RecordedFrame(decode, time_ns), time_ns, time_ns)
