"""Writes small bags and LeRobot data sets of any profile, with no ROS."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from flower_vla_ros.robots.channels import BASE, POSE, TWIST, VELOCITIES

STORE = get_typestore(Stores.ROS2_JAZZY)
EPOCH_NS = 1_700_000_000 * 10**9
_NONE = np.empty(0)


def message(kind, *fields):
    package, name = kind.split("/")
    return STORE.types[f"{package}/msg/{name}"](*fields)


def time_ns(seconds):
    return EPOCH_NS + round(seconds * 1e9)


def header(seconds):
    """None is unstamped."""
    stamp = message("builtin_interfaces/Time", *divmod(0 if seconds is None else time_ns(seconds), 10**9))
    return message("std_msgs/Header", stamp, "")


def picture(seconds, size=(24, 32)):
    """A frame that tells its time: its red channel holds tenths of a second."""
    pixels = np.random.default_rng(round(seconds * 1000)).integers(0, 256, (*size, 3), np.uint8)
    pixels[..., 0] = round(seconds * 10) % 256
    return pixels


def wave(profile, space, seconds):
    """A command in which every channel of `space` moves."""
    values = {}
    for index, name in enumerate(filter(None, profile.actions[space])):
        swing = math.sin(2 * seconds + index)
        if name in profile.grippers:
            values[name] = profile.grippers[name].command(0.5 + swing / 2)
        else:
            values[name] = swing * (0.3 * profile.joints[name].per_si if name in profile.joints else 0.1)
    return values


class Recorder:
    """Times are seconds. Messages are written in time order when the bag closes."""

    def __init__(self, profile, namespace=""):
        self.profile, self._namespace, self.messages = profile, namespace, []

    def add(self, topic, seconds, content):
        self.messages.append((time_ns(seconds), topic if topic[0] == "/" else f"{self._namespace}/{topic}", content))

    def say(self, topic, seconds, text):
        """On one of the node's topics: instruction, active_instruction, authority or episode."""
        self.add(f"flower_vla/{topic}", seconds, message("std_msgs/String", text))

    def image(self, topic, seconds, pixels, late_s=0.0):
        if topic.endswith("/compressed"):
            data = cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].ravel()
            content = message("sensor_msgs/CompressedImage", header(seconds), "png", data)
        else:
            (height, width), encoding = pixels.shape[:2], "rgb8" if pixels.ndim == 3 else "mono8"
            layout = (height, width, encoding, 0, pixels.size // height)
            content = message("sensor_msgs/Image", header(seconds), *layout, pixels.ravel())
        self.add(topic, seconds + late_s, content)

    def joints(self, seconds, positions=None):
        positions = dict.fromkeys(self.profile.measured_joints, 0.0) | (positions or {})
        for source in self.profile.joint_states:
            names = [name for name in self.profile.measured_joints if name.startswith(source.prefix)]
            columns = [name.removeprefix(source.prefix) for name in names], np.array([positions[n] for n in names])
            self.add(source.topic, seconds, message("sensor_msgs/JointState", header(seconds), *columns, _NONE, _NONE))

    def sense(self, seconds, positions=None):
        self.joints(seconds, positions)
        for camera in self.profile.cameras.values():
            self.image(camera.topic, seconds, picture(seconds))

    def pose(self, topic, seconds, values):
        numbers = [values[name] for name in POSE]
        parts = message("geometry_msgs/Point", *numbers[:3]), message("geometry_msgs/Quaternion", *numbers[3:])
        pose = message("geometry_msgs/Pose", *parts)
        self.add(topic, seconds, message("geometry_msgs/PoseStamped", header(seconds), pose))

    def mirror(self, seconds, values):
        """As the node's flower_vla/commands."""
        numbers, is_velocity = np.array(list(values.values())), np.array([name in VELOCITIES for name in values])
        columns = np.where(is_velocity, np.nan, numbers), np.where(is_velocity, numbers, np.nan), _NONE
        self.add(
            "flower_vla/commands", seconds, message("sensor_msgs/JointState", header(seconds), [*values], *columns)
        )

    def command(self, seconds, values):
        """Unstamped, on those of the profile's own outputs that `values` fills."""
        for output in self.profile.outputs:
            if set(output.channels) <= values.keys():
                if output.type == "PoseStamped":
                    self.pose(output.topic, seconds, values)
                else:
                    self.add(output.topic, seconds, _command_message(output, values))

    def demonstrate(self, space, start_s=0.0, end_s=2.0, script=None, send=None):
        """Sensors and commands at 10 Hz. `script(seconds)` is the command, and the joints are where it puts them."""
        for tick in range(round(start_s * 10), round(end_s * 10)):
            values = script(tick / 10) if script else wave(self.profile, space, tick / 10)
            self.sense(tick / 10, values)
            (send or self.mirror)(tick / 10, values)


def _command_message(output, values):
    numbers = np.array([values[name] for name in output.channels])
    if output.type == "JointState":
        return message("sensor_msgs/JointState", header(None), output.wire_names, numbers, _NONE, _NONE)
    if output.type == "JointTrajectory":
        duration = message("builtin_interfaces/Duration", 0, 10**8)
        point = message("trajectory_msgs/JointTrajectoryPoint", numbers, _NONE, _NONE, _NONE, duration)
        return message("trajectory_msgs/JointTrajectory", header(None), output.wire_names, [point])
    if output.type == "Float64MultiArray":
        return message("std_msgs/Float64MultiArray", message("std_msgs/MultiArrayLayout", [], 0), numbers)
    six = [values[BASE[0]], 0, 0, 0, 0, values[BASE[1]]] if output.drives == "base" else [values[n] for n in TWIST]
    twist = message("geometry_msgs/Twist", *(message("geometry_msgs/Vector3", *part) for part in (six[:3], six[3:])))
    return twist if output.type == "Twist" else message("geometry_msgs/TwistStamped", header(None), twist)


def save_messages(path, messages, storage="mcap", compression=None):
    """`messages` are (receive time, topic, message). `compression` is file, message or, for MCAP, storage."""
    writer = Writer(Path(path), version=8, storage_plugin=StoragePlugin[storage.upper()])
    if compression:
        writer.set_compression(CompressionMode[compression.upper()], CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for received_ns, topic, content in sorted(messages, key=lambda entry: entry[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, content.__msgtype__, typestore=STORE)
            writer.write(connections[topic], received_ns, STORE.serialize_cdr(content, content.__msgtype__))


@contextmanager
def new_bag(path, profile, namespace="", instruction="wave", **options):
    recorder = Recorder(profile, namespace)
    if instruction:
        recorder.say("instruction", 0, instruction)
    yield recorder
    save_messages(path, recorder.messages, **options)


def write_bag(path, profile, space, episodes=1, seconds=2.0, **options):
    """Episodes of `wave` on the mirror topic, one every 10 s."""
    with new_bag(path, profile, **options) as bag:
        for start_s in range(0, 10 * episodes, 10):
            bag.say("episode", start_s, "start")
            bag.demonstrate(space, start_s, start_s + seconds)
            bag.say("episode", start_s + seconds, "stop")
    return path


def write_lerobot(path, version, episodes, names, fps=10, kind="video"):
    """`episodes` are (task, actions, states). The camera `observation.images.top` shows grey level 8 * frame number."""
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq

    camera, v3 = "observation.images.top", version == "v3.0"
    tasks = list(dict.fromkeys(task for task, _, _ in episodes))
    vector = {"dtype": "float32", "shape": [len(names)], "names": names if v3 else [names]}
    stem = "chunk-{chunk_index:03d}/file-{file_index:03d}" if v3 else "episode_{episode_index:06d}"
    info = {
        "codebase_version": version,
        "fps": fps,
        "data_path": f"data/{stem}.parquet" if v3 else f"data/chunk-{{episode_chunk:03d}}/{stem}.parquet",
        "video_path": f"videos/{{video_key}}/{stem}.mp4",
        "features": {"action": vector, "observation.state": vector, camera: {"dtype": kind, "shape": [32, 32, 3]}},
    }

    def place(name):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        return path / name

    rows, listing = [], []
    for number, (task, actions, states) in enumerate(episodes):
        parts = {f"{stem}/{key}_index": 0 for stem in ("data", f"videos/{camera}") for key in ("chunk", "file")}
        listing.append({"episode_index": number, f"videos/{camera}/from_timestamp": len(rows) / fps, **parts})
        for index, (action, state) in enumerate(zip(actions, states, strict=True)):
            row = {"action": list(action), "observation.state": list(state), "timestamp": np.float32(index / fps)}
            pixels = np.full((32, 32, 3), 8 * len(rows) % 256, np.uint8)
            if kind == "image":
                row[camera] = {"bytes": cv2.imencode(".png", pixels)[1].tobytes(), "path": "frame.png"}
            rows.append((row | {"episode_index": number, "task_index": tasks.index(task)}, pixels))
    for number in range(1 if v3 else len(episodes)):
        own = [pair for pair in rows if v3 or pair[0]["episode_index"] == number]
        keys = {"chunk_index": 0, "file_index": 0, "episode_chunk": 0, "episode_index": number, "video_key": camera}
        pq.write_table(pa.Table.from_pylist([row for row, _ in own]), place(info["data_path"].format(**keys)))
        if kind == "video":
            with av.open(place(info["video_path"].format(**keys)), "w") as video:
                lossless = {"pix_fmt": "rgb24", "options": {"qp": "0"}}
                stream = video.add_stream("libx264rgb", fps, width=32, height=32, gop_size=7, **lossless)
                for _, pixels in own:
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
                video.mux(stream.encode())
    place("meta/info.json").write_text(json.dumps(info))
    if v3:
        pq.write_table(pa.Table.from_pylist(listing), place("meta/episodes/chunk-000/file-000.parquet"))
        columns = {"task_index": range(len(tasks)), "__index_level_0__": tasks}
        pq.write_table(pa.table(columns), place("meta/tasks.parquet"))
    else:
        place("meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listing))
        lines = (json.dumps({"task_index": index, "task": task}) + "\n" for index, task in enumerate(tasks))
        place("meta/tasks.jsonl").write_text("".join(lines))
    return path
