"""Scores the episodes of a free-running simulator, and records them for a video."""

from dataclasses import dataclass

from flower_vla_ros.sim.mujoco.world import World
from flower_vla_ros.sim.tasks import CAMERA_FOV_RAD, draw_layout, episode_random
from flower_vla_ros.sim.video import FILM_RATE_HZ, OVERVIEW_SIZE, VideoFrame

_LINGER_NS = 10**9
"""The pause between a success and the next reset, so that a viewer can see the result."""
_MAX_FILM_S = 60


@dataclass(frozen=True)
class Score:
    episode: int
    instruction: str
    success: bool
    time_s: float


class Episodes:
    """An episode's time runs from its first command. If it is `timed`, it fails at the task's time limit."""

    def __init__(self, world: World, *, timed: bool) -> None:
        self._world, self._timed = world, timed
        self.scores: list[Score] = []
        self.film: list[VideoFrame] = []
        """The first minute in which the robot was commanded. Nothing is drawn until it is asked for."""
        self.begin(0, 0)

    def begin(self, seed: int, episode: int) -> None:
        self._world.reset(draw_layout(self._world.task, episode_random(seed, episode)))
        self._episode = episode
        self._started_ns: int | None = None
        self._ends_ns: int | None = None

    def note_command(self) -> None:
        if self._started_ns is None:
            self._started_ns = self._world.time_ns

    @property
    def is_over(self) -> bool:
        return self._ends_ns is not None and self._world.time_ns >= self._ends_ns

    def judge(self) -> Score | None:
        """Returns the episode's score at the moment when it is decided, and otherwise None."""
        world = self._world
        if self._started_ns is None or self._ends_ns is not None:
            return None
        time_s, success = (world.time_ns - self._started_ns) / 1e9, world.success
        if not (success or (self._timed and time_s >= world.task.time_limit_s)):
            return None
        self._ends_ns = world.time_ns + success * _LINGER_NS
        self.scores.append(Score(self._episode, world.layout.instruction, success, time_s))
        return self.scores[-1]

    def photograph(self) -> None:
        """Adds a frame to the video. Call it at `FILM_RATE_HZ`."""
        world, (width, height) = self._world, OVERVIEW_SIZE
        if self._started_ns is not None and len(self.film) < _MAX_FILM_S * FILM_RATE_HZ:
            cameras = [world.photograph(role, width // 2, height // 2) for role in CAMERA_FOV_RAD]
            self.film.append(VideoFrame(world.photograph("overview", width, height), cameras, world.layout.instruction))
