"""The exceptions that users are meant to read."""


class FlowerError(ValueError):
    """Bad input. The message names the setting or topic, what was found, and the fix."""


class NoActionError(FlowerError):
    """The model ran, but its answer to this observation is no action. Another observation may get one."""


class DeviceError(FlowerError):
    """The machine cannot run the model, whatever the input. It is for whoever runs the model to mend."""
