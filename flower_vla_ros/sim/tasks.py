"""The robots, tasks and seeded layouts as plain data, for any simulator to build. Lengths are metres, colours RGB."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from flower_vla_ros.errors import FlowerError

Vector = tuple[float, float, float]
Purpose = Literal["evaluation", "collection"]

CUBE_SIDE_M = 0.05
CUBE_MASS_KG = 0.06
CUBE_SPACING_M = 0.13
CUBE_COLOURS: dict[str, Vector] = {"red": (0.95, 0.05, 0.05), "green": (0.05, 0.85, 0.05), "blue": (0.05, 0.15, 1.0)}
TABLE_HEIGHT_M = 0.72
CUBE_RESTING_M = TABLE_HEIGHT_M + CUBE_SIDE_M / 2
"""The height of the centre of a cube on the table."""
LIFTED_M = 0.08
"""A task is solved when both fingers hold the named cube this far above the table."""
FINGER_TRAVEL_M = 0.06
WORDINGS = (
    "pick up the {} cube",
    "lift the {} cube",
    "grab the {} cube",
    "pick up the {} block",
    "lift the {} block",
    "take the {} one",
)

CAMERA_ASPECT = 4 / 3
"""Width over height of every camera's view. An image of another shape is the same view, stretched."""
CAMERA_FOV_RAD = {"primary": 1.0, "wrist": 1.65}
"""Horizontal field of view by role. The camera sits at the URDF frame `<role>_camera`."""
OVERVIEW_FOV_RAD = 0.95


@dataclass(frozen=True)
class Arm:
    prefix: str
    """The prefix of the arm's links and gripper joints in the URDF."""
    joints: tuple[str, ...]
    home_rad: tuple[float, ...]

    @property
    def gripper(self) -> str:
        """The gripper's joint, which is one finger's distance from the middle. The other finger mimics it."""
        return f"{self.prefix}gripper"

    @property
    def tool(self) -> str:
        return f"{self.prefix}tool"


@dataclass(frozen=True)
class Robot:
    name: str
    arms: tuple[Arm, ...]
    """The last one carries the wrist camera, and does the picking."""
    action_spaces: tuple[str, ...]
    mobile: bool

    @property
    def urdf(self) -> Path:
        return Path(__file__).parent / "urdf" / f"{self.name}.urdf"

    @property
    def description(self) -> str:
        return self.urdf.read_text(encoding="utf-8")

    @property
    def profile(self) -> str:
        return f"sim_{self.name}"

    @property
    def joints(self) -> tuple[str, ...]:
        """The joints that take commands: each arm's, followed by its gripper."""
        return tuple(name for arm in self.arms for name in (*arm.joints, arm.gripper))

    @property
    def picking(self) -> slice:
        """Where the picking arm is in `joints`. Its gripper follows it, and is the last."""
        return slice(-1 - len(self.arms[-1].joints), -1)

    @property
    def turning(self) -> tuple[bool, ...]:
        """Which of `joints` are not grippers."""
        return tuple(not name.endswith("gripper") for name in self.joints)

    @property
    def home(self) -> tuple[float, ...]:
        return tuple(position for arm in self.arms for position in (*arm.home_rad, FINGER_TRAVEL_M))


@dataclass(frozen=True)
class Box:
    centre: Vector
    size: Vector


@dataclass(frozen=True)
class Task:
    name: str
    robot: Robot
    table_centre: tuple[float, float]
    table_size: tuple[float, float]
    cube_range: tuple[tuple[float, float], tuple[float, float]]
    """Lowest and highest x, y of a cube's centre."""
    base_range: tuple[Vector, Vector]
    """Lowest and highest x, y, yaw of `base_link` at the start."""
    base_height_m: float
    overview: tuple[Vector, Vector]
    """Where a spectator stands, and the point they look at."""
    time_limit_s: float

    @property
    def table(self) -> tuple[Box, ...]:
        """The table's top, followed by its legs."""
        (x, y), (length, width), thickness = self.table_centre, self.table_size, 0.04
        leg = TABLE_HEIGHT_M - thickness
        corners = [(x + i * (length / 2 - 0.05), y + j * (width / 2 - 0.05)) for i in (-1, 1) for j in (-1, 1)]
        top = Box((x, y, leg + thickness / 2), (length, width, thickness))
        return (top, *(Box((*corner, leg / 2), (0.045, 0.045, leg)) for corner in corners))


@dataclass(frozen=True)
class Layout:
    """Everything that differs between the episodes of a task."""

    cubes: dict[str, Vector]
    """x, y and yaw on the table, by colour."""
    target: str
    wording: str
    base: Vector
    """x, y and yaw of `base_link`."""
    joints: tuple[float, ...]
    """In the order of `Robot.joints`."""
    light_direction: Vector
    light_colour: Vector
    ambient: float
    table_colour: Vector
    floor_colour: Vector

    @property
    def instruction(self) -> str:
        return self.wording.format(self.target)

    @property
    def wrong_instruction(self) -> str:
        """The same words, naming another cube on the table."""
        colours = list(self.cubes)
        return self.wording.format(colours[colours.index(self.target) - 1])


_ALOHA_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate")
BIMANUAL = Robot(
    "bimanual",
    tuple(
        Arm(side, tuple(side + name for name in _ALOHA_JOINTS), (0.0, -0.04, 1.95, 0.0, 1.23, 0.0))
        for side in ("left_", "right_")
    ),
    ("bimanual_nav",),
    mobile=True,
)
ARM = Robot(
    "arm",
    (Arm("", tuple(f"joint{n}" for n in range(1, 8)), (0.0, 0.15, 0.0, 1.81, 0.0, 1.18, 0.0)),),
    ("joint_single", "eef_delta"),
    mobile=False,
)
TASKS = {
    task.name: task
    for task in (
        Task(
            "bimanual-pick",
            BIMANUAL,
            table_centre=(0.98, 0.0),
            table_size=(0.5, 1.1),
            cube_range=((0.82, -0.22), (0.98, 0.22)),
            base_range=((-0.12, -0.04, -0.08), (0.03, 0.08, 0.08)),
            base_height_m=0.0,
            overview=((1.75, -1.65, 1.75), (0.45, 0.0, 0.68)),
            time_limit_s=10.0,
        ),
        Task(
            "arm-pick",
            ARM,
            table_centre=(0.36, 0.0),
            table_size=(1.1, 1.0),
            cube_range=((0.33, -0.21), (0.52, 0.21)),
            base_range=((0.0, 0.0, 0.0), (0.0, 0.0, 0.0)),
            base_height_m=TABLE_HEIGHT_M,
            overview=((1.0, -1.15, 1.5), (0.35, 0.0, 0.9)),
            time_limit_s=8.0,
        ),
    )
}


def find_task(name: str) -> Task:
    if name not in TASKS:
        raise FlowerError(f"There is no task {name!r}. Choose one of: {', '.join(TASKS)}.")
    return TASKS[name]


def choose_action_space(task: Task, name: str | None) -> str:
    spaces = task.robot.action_spaces
    if name is not None and name not in spaces:
        raise FlowerError(f"The robot of {task.name} has no action space {name!r}. Choose one of: {', '.join(spaces)}.")
    return name or spaces[0]


def episode_random(seed: int, episode: int, purpose: Purpose = "evaluation") -> np.random.Generator:
    """Each purpose has streams of its own, so that no choice of seed evaluates on a recorded layout."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(purpose == "collection"), episode)))


def draw_layout(task: Task, random: np.random.Generator) -> Layout:
    def vector(values: np.ndarray) -> Vector:
        x, y, z = values.tolist()
        return x, y, z

    def surface(darkest: float, lightest: float) -> Vector:
        warmth = random.uniform(-0.04, 0.14)
        return vector(random.uniform(darkest, lightest) * np.array([1 + warmth, 1, 1 - 1.5 * warmth]))

    count = len(CUBE_COLOURS)
    while True:
        places = random.uniform(*task.cube_range, size=(count, 2))
        if np.linalg.norm(places[:, None] - places, axis=-1)[np.triu_indices(count, 1)].min() >= CUBE_SPACING_M:
            break
    poses = np.column_stack([places, random.uniform(-0.5, 0.5, count)])
    turning = task.robot.turning
    light = np.append(random.uniform(-0.7, 0.7, 2), -1.0)
    return Layout(
        cubes={colour: vector(pose) for colour, pose in zip(CUBE_COLOURS, poses, strict=True)},
        target=list(CUBE_COLOURS)[random.integers(count)],
        wording=WORDINGS[random.integers(len(WORDINGS))],
        base=vector(random.uniform(*task.base_range)),
        joints=tuple((task.robot.home + random.uniform(-0.06, 0.06, len(turning)) * turning).tolist()),
        light_direction=vector(light / np.linalg.norm(light)),
        light_colour=vector(random.uniform(0.35, 0.7) * random.uniform(0.92, 1.08, 3)),
        ambient=random.uniform(0.3, 0.55),
        table_colour=surface(0.5, 0.85),
        floor_colour=surface(0.4, 0.8),
    )
