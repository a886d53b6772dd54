"""Passes the package's Python log records, such as those of model loading, to a ROS logger."""

import logging
from typing import Any

_PACKAGE_LOGGER = logging.getLogger("flower_vla_ros")


class LogForwarder(logging.Handler):
    """Replaces the package logger's handlers until `restore` is called, so that no record is printed twice."""

    def __init__(self, ros_logger: Any) -> None:
        super().__init__()
        self._ros_logger = ros_logger
        self._replaced, self._previous_level = _PACKAGE_LOGGER.handlers, _PACKAGE_LOGGER.level
        _PACKAGE_LOGGER.handlers = [self]
        _PACKAGE_LOGGER.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy refuses to log two severities from the same line of code.
        if record.levelno >= logging.ERROR:
            self._ros_logger.error(self.format(record))
        elif record.levelno >= logging.WARNING:
            self._ros_logger.warning(self.format(record))
        else:
            self._ros_logger.info(self.format(record))

    def restore(self) -> None:
        _PACKAGE_LOGGER.handlers = self._replaced
        _PACKAGE_LOGGER.setLevel(self._previous_level)
