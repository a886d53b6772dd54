"""The two messages of lockstep, each as JSON in a `std_msgs/String`. docs/simulation.md describes their use."""

from typing import Any, TypeVar

from pydantic import Field, ValidationError
from std_msgs.msg import String

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.common.limits import MAX_INSTRUCTION_CHARACTERS
from flower_vla_ros.errors import FlowerError

STEP_TOPIC, DONE_TOPIC = "lockstep/step", "lockstep/done"


class LockstepRequest(StrictModel):
    """The simulator has published `/clock` and every sensor at this time, and stands still."""

    time_ns: int = Field(gt=0)
    episode: int = Field(0, description="Another number than in the last step says that the scene was reset.")
    instruction: str = Field("", max_length=MAX_INSTRUCTION_CHARACTERS)


class LockstepReply(StrictModel):
    """The node has published this command, which may be empty, for the step of this time."""

    time_ns: int
    period_ns: int = Field(gt=0, description="The profile's command period, after which the next step is due.")
    command: dict[str, float]


Message = TypeVar("Message", bound=StrictModel)


def encode(message: LockstepRequest | LockstepReply) -> Any:
    return String(data=message.model_dump_json())


def decode(kind: type[Message], text: Any) -> Message:
    try:
        return kind.model_validate_json(text.data)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = " ".join([*map(str, fault["loc"]), fault["msg"]])
        raise FlowerError(
            f"Ignored {text.data!r:.100} on {STEP_TOPIC if kind is LockstepRequest else DONE_TOPIC}: "
            f"{cause}. Send JSON with the keys {list(kind.model_fields)}."
        ) from None
