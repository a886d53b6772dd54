"""Everything that decides the result of a training run. `flower-vla finetune --help` explains each."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.common.limits import MAX_IMAGE_SIDE

Size = Literal["tiny", "small", "base", "large"]
Part = Literal["vlm", "vision", "embeddings"]


class Data(StrictModel):
    """Recordings of one robot in one action space."""

    robot: str
    action_space: str | None = None
    paths: tuple[Path, ...]


class TrainSettings(StrictModel):
    """None leaves a choice to the checkpoint that training starts from, or to the model's size."""

    start: str | None = None
    preset: str | None = None
    size: Size | None = None

    cameras: tuple[str, ...] = ()
    image_size: int | None = Field(None, gt=0, le=MAX_IMAGE_SIDE)
    frames: int | None = Field(None, ge=1, le=100)
    rate_hz: float | None = Field(None, ge=0.1, le=1000)
    chunk_length: int | None = Field(None, ge=1, le=1000)
    state: bool = True
    relative_joints: bool | None = None
    prompt: str | None = None

    freeze: tuple[Part, ...] = ()
    token_dropout: float | None = Field(None, ge=0, lt=1)
    text_dropout: float = Field(0, ge=0, lt=1)
    guidance: float = 1.0
    time_sampler: Literal["uniform", "ln", "pi_zero"] = "uniform"
    noise_draws: int = Field(2, ge=1, le=64)
    mask_loss: float = Field(0, ge=0)
    colour_jitter: float = Field(0.2, ge=0, lt=1)
    shift: float = Field(0.04, ge=0, le=0.5)

    steps: PositiveInt = 10_000
    batch_size: int | None = Field(None, ge=1, le=65536)
    accumulate: PositiveInt | None = None
    optimizer: Literal["adamw", "muon"] | None = None
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    ema: float = Field(0.999, ge=0, lt=1)
    held_out: float = Field(0.05, ge=0, lt=1)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _consistent(self) -> "TrainSettings":
        if (self.start is None) == (self.size is None):
            raise ValueError(
                "give either --from (a FLOWER checkpoint or Florence-2) or --size (to start from scratch)."
            )
        if self.guidance != 1 and not self.text_dropout:
            raise ValueError("--guidance needs a model that has also seen no text. Add --text-dropout 0.1.")
        if self.relative_joints and not self.state:
            raise ValueError("--relative-joints are offsets from the state. Leave out --no-state.")
        if len(set(self.cameras)) < len(self.cameras):
            raise ValueError(f"--camera names a role twice in {list(self.cameras)}. Give each once.")
        return self


class Machine(StrictModel):
    """How a run is carried out. These may change when it is resumed."""

    device: Literal["auto", "cpu"] = "auto"
    dtype: str | None = None
    gradient_checkpointing: bool | None = None
    save_every: PositiveInt = 1000
    cache: Path | None = None
