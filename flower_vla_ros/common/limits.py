"""The fixed sizes of observations and actions. It imports nothing, since `flower-vla --help` reads it."""

ACTION_SPACES = {"joint_single": 8, "eef_delta": 7, "bimanual_nav": 16}
"""Width of each action space, in FLOWER's index order."""
MAX_IMAGE_SIDE = 8192
MAX_INSTRUCTION_CHARACTERS = 2000
