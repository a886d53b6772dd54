"""Decides what a policy trained on one robot's recordings takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flower_vla_ros.common.config_files import validate
from flower_vla_ros.data.open import find_recordings, recorded_space
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.checkpoint import PolicyVariant
from flower_vla_ros.models.flower.text import prompt_template
from flower_vla_ros.models.tokens import PLACEHOLDER
from flower_vla_ros.policy import PolicySpec
from flower_vla_ros.robots.action_map import ActionMap, check_action_width, describe_actions, describe_state
from flower_vla_ros.robots.profile import Profile, load_profile
from flower_vla_ros.robots.training_record import record_profile
from flower_vla_ros.training.init_model import InitialModel
from flower_vla_ros.training.settings import Data, TrainSettings

USUAL_RATE_HZ = 10.0
_SPACE_WORDS = {"eef_delta": "Delta End-Effector", "joint_single": "joint position", "bimanual_nav": "joint position"}


@dataclass(frozen=True)
class Layout:
    paths: list[Path]
    mapping: ActionMap
    entry: PolicyVariant
    """The checkpoint's entry, still without its statistics."""


def lay_out(
    data: Sequence[Data], settings: TrainSettings, selection: Selection, start: InitialModel
) -> dict[str, Layout]:
    """Groups the recordings by robot and action space.

    The keys are the names of the checkpoint's entries, `robot/space`.
    """
    groups: dict[str, tuple[Profile, str, list[Path]]] = {}
    for part in data:
        profile, paths = load_profile(part.robot), find_recordings(part.paths)
        space = part.action_space or recorded_space(paths[0], profile, selection.namespace)
        known, _, all_paths = groups.setdefault(f"{profile.name}/{space}", (profile, space, []))
        if known != profile:
            raise FlowerError(f"Two different profiles are named {profile.name}. Give each its own `name`.")
        all_paths += paths
    roles = {role for profile, _, _ in groups.values() for role in profile.cameras}
    if unknown := [role for role in settings.cameras if role not in roles]:
        raise FlowerError(f"--camera names {unknown}, but the profiles have {sorted(roles)}. Choose from those.")
    layouts = {}
    for name, (profile, space, paths) in groups.items():
        entry = _entry(profile, space, settings, start, start.entries.get(name))
        layouts[name] = Layout(find_recordings(paths), ActionMap(profile, entry.spec), entry)
    return layouts


def _entry(
    profile: Profile, space: str, settings: TrainSettings, start: InitialModel, earlier: PolicyVariant | None
) -> PolicyVariant:
    """Describes one entry.

    `earlier` is the same entry of the initial checkpoint, and supplies what the settings leave open.
    """
    profile.action_channels(space)  # Refuses a space that the profile lacks.
    if space not in start.heads:
        raise FlowerError(
            f"Profile {profile.name} has the action space {space}, but the model has heads only for "
            f"{list(start.heads)}. Map one of those under `actions`, and choose it with --action-space."
        )
    check_action_width(profile, space, start.heads[space])
    was = earlier.spec if earlier else None
    rate_hz = settings.rate_hz or (was and was.rate_hz) or USUAL_RATE_HZ
    one_second = was.chunk_length if was and was.rate_hz == rate_hz else max(round(rate_hz), 1)
    chunk_length = settings.chunk_length or one_second
    roles = settings.cameras or (was.cameras if was else profile.cameras)
    if not (cameras := [role for role in roles if role in profile.cameras]):
        raise FlowerError(
            f"Profile {profile.name} has none of the cameras {list(roles)}. "
            f"Add --camera with one of {list(profile.cameras)}."
        )
    spec = PolicySpec(
        action_space=space,
        actions=describe_actions(profile, space),
        state=describe_state(profile, space) if settings.state else (),
        cameras=cameras,
        image_size=settings.image_size or start.image_size,
        frames=settings.frames or (was.frames if was else 1),
        rate_hz=rate_hz,
        chunk_length=chunk_length,
        play_steps=max(chunk_length // 2, 1),
        robot=profile.name,
    )
    spec = spec.model_copy(update={"trained_with": record_profile(profile, spec)})
    prompt = prompt_template(profile.name, _SPACE_WORDS.get(space, space), arms=2 if space == "bimanual_nav" else 1)
    usual_prompt = earlier.prompt if earlier else PLACEHOLDER if start.knows_words_only else prompt
    was_relative = settings.state and bool(earlier and earlier.relative_joints)
    fields = {
        "spec": spec,
        "action_statistics": None,
        "prompt": settings.prompt or usual_prompt,
        "frequency": rate_hz,
        "relative_joints": was_relative if settings.relative_joints is None else settings.relative_joints,
    }
    return validate(PolicyVariant, fields, "finetune")
