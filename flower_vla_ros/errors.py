"""The exceptions that users are meant to read."""


class FlowerError(ValueError):
    """Bad input. The message names the setting or topic, what was found, and the fix."""


class NoActionError(FlowerError):
    """The model ran, but gave no valid action for this observation. It may give one for the next."""


class DeviceError(FlowerError):
    """The machine cannot run the model, whatever the input. A server reports it as its own fault, not the client's."""
