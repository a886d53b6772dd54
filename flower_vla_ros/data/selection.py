"""The options that choose which parts of the recordings become samples. `flower-vla finetune --help` explains each."""

from pydantic import Field

from flower_vla_ros.common.config_files import StrictModel


class Selection(StrictModel):
    instruction: str | None = None
    exclude: tuple[str, ...] = ()
    include_policy: bool = False
    trim_idle: bool = True
    max_gap_s: float = Field(0.5, gt=0, le=3600)
    namespace: str | None = None
