"""The network's sizes and settings."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from flower_vla_ros.common.config_files import StrictModel

TOWER_HEADS = 16
"""The number of attention heads of every vision tower that OpenVLA can be built on. No file states it."""
Activation = Literal["gelu", "quick_gelu"]


class TowerConfig(StrictModel):
    width: PositiveInt
    mlp_width: PositiveInt
    depth: PositiveInt
    """The number of stored blocks. The last one has no effect on the output."""
    patch_size: PositiveInt = 14
    class_token: bool = False
    registers: int = 0
    layer_scale: bool = False
    attention_pool: bool = False
    """Whether the checkpoint stores an attention pool. It has no effect on the output."""
    activation: Activation = "gelu"


class LlamaConfig(StrictModel):
    """The defaults are those of transformers 4.40, which the published configs rely on."""

    vocab_size: PositiveInt = 32064
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 32
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    bos_token_id: int = 1
    eos_token_id: int = 2

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _divisible(self) -> "LlamaConfig":
        heads = self.num_attention_heads
        if self.hidden_size % (2 * heads) or heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads is {heads}, which does not fit a width of {self.hidden_size} with "
                f"{self.num_key_value_heads} key heads. Correct text_config."
            )
        return self


DINOV2 = TowerConfig(width=1024, mlp_width=4096, depth=24, class_token=True, registers=4, layer_scale=True)
SIGLIP = TowerConfig(width=1152, mlp_width=4304, depth=27, attention_pool=True)


class OpenVlaConfig(StrictModel):
    """The defaults are the published 7 B model."""

    towers: tuple[TowerConfig, ...] = (DINOV2, SIGLIP)
    llama: LlamaConfig = LlamaConfig()
    image_size: PositiveInt = 224
    n_action_bins: int = 256
    pad_to_multiple_of: int = 64

    @property
    def patches(self) -> int:
        return (self.image_size // self.towers[0].patch_size) ** 2

    @property
    def action_ids(self) -> range:
        """The last ids of the vocabulary before it was padded."""
        end = self.llama.vocab_size - self.pad_to_multiple_of
        return range(end - self.n_action_bins, end)

    @model_validator(mode="after")
    def _consistent(self) -> "OpenVlaConfig":
        if self.n_action_bins < 2 or self.pad_to_multiple_of < 0 or self.action_ids.start < 0:
            raise ValueError(
                f"n_action_bins {self.n_action_bins} and pad_to_multiple_of {self.pad_to_multiple_of} do not fit a "
                f"vocabulary of {self.llama.vocab_size}. Correct them."
            )
        if any(tower.width % TOWER_HEADS or tower.patch_size != self.towers[0].patch_size for tower in self.towers):
            raise ValueError(f"the towers need {TOWER_HEADS} heads and one patch size. Use DINOv2 and SigLIP.")
        return self
