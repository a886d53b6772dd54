"""Puts the supervisor's state into words, for `~/status`."""

from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.supervisor import Supervisor


def describe_status(supervisor: Supervisor, now: Now) -> str:
    """The authority, a colon, and what is happening or why nothing is."""
    authority = supervisor.authority
    if authority == "stopped":
        return f"stopped: {_stopped(supervisor, now)}"
    if problem := supervisor.problem(authority, now):
        return f"{authority}: waiting after a reset. {problem.message}"
    return f"{authority}: {_policy(supervisor, now) if authority == 'policy' else _teleop(supervisor)}"


def _stopped(supervisor: Supervisor, now: Now) -> str:
    cause, problem = supervisor.cause, supervisor.start_problem(supervisor.default_authority, now)
    assert cause
    if problem and (supervisor.is_loading or problem.continues(cause)):
        return problem.message
    return f"{cause.message} {problem.message if problem else 'Ready: call ~/start.'}"


def _policy(supervisor: Supervisor, now: Now) -> str:
    scheduler = supervisor.scheduler
    if not (scheduler and scheduler.plan):
        return "waiting for a first chunk."
    activity = "commanding" if now.ros_ns < scheduler.plan.end_ns else "holding until the next chunk"
    return f"{activity}, mode {scheduler.mode}."


def _teleop(supervisor: Supervisor) -> str:
    sentences = ["a person is in control."]
    for name in sorted(supervisor.grasps.kept.intersection(supervisor.profile.teleop_channels)):
        sentences.append(
            f"The gripper {name} keeps the policy's grasp. Close the leader's gripper at least as far to take it over."
        )
    if supervisor.policy:
        sentences.append("Call ~/start to hand back to the policy.")
    return " ".join(sentences)
