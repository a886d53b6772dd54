"""The one exception that users are meant to read."""


class FlowerError(ValueError):
    """Bad input. The message names the setting or topic, what was found, and the fix."""
