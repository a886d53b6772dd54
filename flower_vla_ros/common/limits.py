"""Upper limits on the size of an observation. This module imports nothing, because `flower-vla --help` reads it."""

MAX_IMAGE_SIDE = 8192
MAX_INSTRUCTION_CHARACTERS = 2000
