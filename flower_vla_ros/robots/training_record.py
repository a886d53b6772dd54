"""Records what of a profile shaped a checkpoint's data, and refuses a profile that contradicts that record."""

import math
from collections.abc import Collection, Iterator

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import PolicySpec, ProfileRecord
from flower_vla_ros.robots.channels import CARTESIAN
from flower_vla_ros.robots.profile import Profile


def record_profile(profile: Profile, spec: PolicySpec) -> ProfileRecord:
    """What a policy with this spec depends on, if it is trained through this profile."""
    used = {dimension.name for dimension in (*spec.actions, *spec.state)}
    settings: dict[str, str | float] = {}
    for role in (role for role in spec.cameras if role in profile.cameras):
        settings[f"cameras.{role}.turn"] = profile.cameras[role].turn
    for name in (name for name in profile.joints if name in used):
        joint = profile.joints[name]
        # In SI units, so that a driver that changes from radians to degrees is no contradiction.
        settings |= {f"joints.{name}.scale": joint.scale, f"joints.{name}.offset": joint.offset / joint.per_si}
    for name in (name for name in profile.grippers if name in used):
        gripper = profile.grippers[name]
        settings |= {f"grippers.{name}.open": gripper.open, f"grippers.{name}.closed": gripper.closed}
        if gripper.state:
            settings[f"grippers.{name}.state.open"] = gripper.state.open
            settings[f"grippers.{name}.state.closed"] = gripper.state.closed
    if profile.end_effector and CARTESIAN & used:
        settings["end_effector.frame"] = profile.end_effector.frame
        if profile.end_effector.tip_link:
            settings["end_effector.tip_link"] = profile.end_effector.tip_link

    topics: dict[str, tuple[str, ...]] = {
        f"cameras.{role}.topic": (camera.topic,) for role, camera in profile.cameras.items()
    }
    # A prefix tells two arms apart whose drivers use the same joint names.
    for section, streams in (("joint_states", profile.joint_states), ("outputs", profile.outputs)):
        for stream in (stream for stream in streams if stream.prefix):
            key = f"{section}.{stream.prefix}"
            topics[key] = (*topics.get(key, ()), stream.topic)
    return ProfileRecord(settings=settings, topics=topics)


def check_profile(profile: Profile, spec: PolicySpec) -> None:
    """Refuses a profile under which the policy would see other inputs, or move otherwise, than in its training."""
    if not spec.trained_with:
        return
    unused = {f"cameras.{role}.topic" for role in profile.cameras if role not in spec.cameras}
    found = dict(_contradictions(record_profile(profile, spec), spec.trained_with, unused))
    if keys := [key for key in found if key not in profile.changed_since_training]:
        raise FlowerError(
            f"Profile {profile.name} contradicts the profile that the checkpoint was trained with: "
            f"{'; '.join(found[key] for key in keys)}. Undo that or, if the robot has changed and this makes up for "
            f"it, add `changed_since_training: [{', '.join(found)}]` to the profile."
        )


def _contradictions(ours: ProfileRecord, trained: ProfileRecord, unused: Collection[str]) -> Iterator[tuple[str, str]]:
    for key, value in ours.settings.items():
        was = trained.settings.get(key, value)
        if not (value == was or (isinstance(value, float) and isinstance(was, float) and _is_close(value, was))):
            yield key, f"{key} is {value}, and was {was}"
    # A topic may be renamed. It may not take the role that another one had.
    for key in (key for key in ours.topics if key not in unused):
        for topic in ours.topics[key]:
            matches = {role: max(_overlap(topic, one) for one in old) for role, old in trained.topics.items() if old}
            role = max(matches, key=matches.__getitem__, default=key)
            if matches.get(role, 0) > matches.get(key, 0):
                yield key, f"{key} is {topic}, which was {role}"


def _is_close(value: float, was: float) -> bool:
    return math.isclose(value, was, rel_tol=1e-4, abs_tol=1e-9)


def _overlap(topic: str, other: str) -> int:
    """How many name parts two topics share, if they differ only by a namespace or by compression. Otherwise 0."""
    ours, theirs = (name.removesuffix("/compressed").strip("/").split("/") for name in (topic, other))
    shared = min(len(ours), len(theirs))
    return shared + (ours == theirs) if ours[-shared:] == theirs[-shared:] else 0
