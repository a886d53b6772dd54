"""Everything that decides what a FLOWER network computes. The defaults are the published fine-tunes' sizes."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from flower_vla_ros.common.config_files import StrictModel

Variant = Literal["pret", "calvin"]
RmsForm = Literal["mean_square", "variance"]
MAX_SAMPLING_STEPS = 100
PUBLISHED_HEADS = {"joint_single": 8, "eef_delta": 7, "bimanual_nav": 16}
"""The action spaces of the published checkpoints and their widths, in the authors' index order."""


class TowerConfig(StrictModel):
    """DaViT, with one entry for each stage."""

    widths: tuple[PositiveInt, ...] = Field((256, 512, 1024, 2048), min_length=1)
    depths: tuple[PositiveInt, ...] = (1, 1, 9, 1)
    kernels: tuple[PositiveInt, ...] = (7, 3, 3, 3)
    strides: tuple[PositiveInt, ...] = (4, 2, 2, 2)
    paddings: tuple[NonNegativeInt, ...] = (3, 1, 1, 1)
    window: PositiveInt = 12
    head_width: PositiveInt = 32
    ffn_ratio: PositiveInt = 4
    max_grid_side: PositiveInt = 50

    @model_validator(mode="after")
    def _consistent(self) -> "TowerConfig":
        if len({len(stages) for stages in (self.widths, self.depths, self.kernels, self.strides, self.paddings)}) > 1:
            raise ValueError("widths, depths, kernels, strides and paddings need one entry for each stage.")
        if any(width % self.head_width for width in self.widths):
            raise ValueError(f"the widths {self.widths} must be multiples of head_width, {self.head_width}.")
        return self

    def grid_side(self, image_size: int) -> int:
        """Cells along one side of the last stage's grid. A frame makes one pooled token, then one for each cell."""
        for kernel, stride, padding in zip(self.kernels, self.strides, self.paddings, strict=True):
            image_size = (image_size + 2 * padding - kernel) // stride + 1
        return image_size


class EncoderConfig(StrictModel):
    """The BART encoder over images and text."""

    width: PositiveInt = 1024
    heads: PositiveInt = 16
    ffn_width: PositiveInt = 4096
    layers: PositiveInt = 12
    max_tokens: PositiveInt = 4096
    vocabulary: PositiveInt = 51290


class Dropouts(StrictModel):
    """Rates that apply in training only."""

    tower_path: float = Field(0.1, ge=0, lt=1)
    encoder: float = Field(0.1, ge=0, lt=1)
    token: float = Field(0.1, ge=0, lt=1, description="Element-wise, on the encoder's output.")
    text: float = Field(0.0, ge=0, lt=1, description="Zeroes a whole sample's text rows, to train for guidance.")
    attention: float = Field(0.1, ge=0, lt=1)
    residual: float = Field(0.1, ge=0, lt=1)
    ffn: float = Field(0.1, ge=0, lt=1)
    state: float = Field(0.2, ge=0, lt=1)


NO_DROPOUT = Dropouts(**dict.fromkeys(Dropouts.model_fields, 0.0))


class FlowerConfig(StrictModel):
    variant: Variant = Field(
        "calvin",
        description="pret: Flow, images, text; padding takes part; Lanczos resizing. "
        "calvin: images, Flow, text; padding is hidden; bilinear resizing.",
    )
    tower: TowerConfig = TowerConfig()
    encoder: EncoderConfig = EncoderConfig()
    text_length: int = Field(77, ge=3, description="Most tokens in a prompt. The pret variant always pads to it.")

    width: PositiveInt = 1024
    heads: PositiveInt = 16
    layers: PositiveInt = 18
    ffn_width: PositiveInt = 2816
    adaln_rank: PositiveInt = 256
    positions: Literal["rope", "learned", "none"] = "rope"
    max_chunk_length: PositiveInt = Field(100, description="Rows of the position tables.")
    rope_theta: float = Field(32.0, gt=0, description="For fresh tables only: a checkpoint brings its own.")
    cross_attention: bool = True
    pooled_context: Literal["none", "mean", "readout"] = Field("none", description="What of the context AdaLN sees.")
    adaln_per_space: bool = True
    rms_norm: RmsForm = "mean_square"

    action_heads: dict[str, PositiveInt] = Field(
        default_factory=PUBLISHED_HEADS.copy,
        min_length=1,
        description="The width of each action space that has an encoder and a decoder.",
    )
    action_dim: PositiveInt = Field(16, description="Columns of noise, targets and velocities.")
    state_widths: dict[str, PositiveInt] = Field({}, description="The action spaces that have a state encoder.")

    sampling_steps: int = Field(4, ge=1, le=MAX_SAMPLING_STEPS)
    guidance: float = Field(1.0, description="Classifier-free guidance on the text; 1 is none.")
    guidance_start: NonNegativeInt | None = Field(
        None, description="The first row that guidance zeroes. None is the text's start; the authors fix 51 or 101."
    )
    dropout: Dropouts = Dropouts()

    @model_validator(mode="after")
    def _consistent(self) -> "FlowerConfig":
        if unknown := self.state_widths.keys() - self.action_heads.keys():
            raise ValueError(f"state_widths names {sorted(unknown)}, but action_heads has {list(self.action_heads)}.")
        if self.width % (2 * self.heads) or self.encoder.width % self.encoder.heads:
            raise ValueError("width must be a multiple of twice the heads, and encoder.width of encoder.heads.")
        return self

    @property
    def resize(self) -> Literal["lanczos", "bilinear"]:
        return "lanczos" if self.variant == "pret" else "bilinear"

    @property
    def hides_padding(self) -> bool:
        return self.variant == "calvin"


def small_config(vocabulary: int, **changes: object) -> FlowerConfig:
    """About a million parameters, for training from scratch on 64 px images, which make 17 tokens each."""
    tower = TowerConfig(
        widths=(32, 64, 64, 64),
        depths=(1, 1, 1, 1),
        kernels=(8, 3, 3, 3),
        strides=(8, 2, 1, 1),
        paddings=(0, 1, 1, 1),
        window=4,
        ffn_ratio=2,
    )
    encoder = EncoderConfig(width=64, heads=2, ffn_width=128, layers=2, max_tokens=512, vocabulary=vocabulary)
    sizes = {"width": 96, "heads": 3, "layers": 3, "ffn_width": 192, "adaln_rank": 32, "text_length": 32}
    return FlowerConfig.model_validate({"tower": tower, "encoder": encoder, "dropout": NO_DROPOUT, **sizes, **changes})
