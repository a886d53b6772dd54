"""Finds out before a start whether the policy can read the instruction."""

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Policy


def instruction_problem(policy: Policy | None, instruction: str, *, ask_server: bool = False) -> StopCause | None:
    """Asking a server blocks the caller, so do that only while no command is due."""
    if not instruction:
        message = "There is no instruction. Set instruction:=, or publish one on ~/instruction."
        return StopCause(Code.NO_INSTRUCTION, message)
    try:
        if policy:
            policy.check_instruction(instruction, ask_server=ask_server)
    except FlowerError as error:
        return StopCause(Code.INSTRUCTION_REFUSED, str(error))
    return None
