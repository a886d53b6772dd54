"""What a ros2_control controller manager has reported, and whether a controller's commands reach the hardware."""

from collections.abc import Iterable
from typing import Any

ACTIVE = 3
"""The ID of the lifecycle state."""


class ControllerStates:
    """Reads the entries of controller_manager_msgs, by the fields that every distribution has."""

    def __init__(self) -> None:
        self._controllers: dict[str, str] = {}
        self._hardware: dict[str, bool] = {}
        self._chained: set[str] = set()
        self._needs: dict[str, set[str]] = {}
        self._offers: dict[str, list[str]] = {}

    def __contains__(self, controller: str) -> bool:
        return controller in self._needs

    def set_lists(self, controllers: Iterable[Any], components: Iterable[Any]) -> None:
        """Takes the answers of list_controllers and list_hardware_components."""
        controllers, components = list(controllers), list(components)
        self._controllers = {one.name: one.state for one in controllers}
        self._chained = {one.name for one in controllers if one.is_chained}
        self._needs = {one.name: {*one.claimed_interfaces, *one.required_command_interfaces} for one in controllers}
        self._hardware = {one.name: one.state.id == ACTIVE for one in components}
        self._offers = {one.name: [offer.name for offer in one.command_interfaces] for one in components}

    def set_activity(self, controllers: Iterable[Any], components: Iterable[Any]) -> None:
        """Takes a message of the manager's activity topic."""
        self._controllers = {one.name: "active" if one.state.id == ACTIVE else "inactive" for one in controllers}
        self._hardware = {one.name: one.state.id == ACTIVE for one in components}

    def inactive_hardware(self, controller: str) -> dict[str, set[str]]:
        """For each component that the controller commands and that is not active, the joints concerned."""
        needs, found = self._needs.get(controller, ()), {}
        for component, offers in self._offers.items():
            if not self._hardware.get(component):
                # A controller that commands another one has that one's name before each interface.
                used = [offer for offer in offers if any(f"/{need}".endswith(f"/{offer}") for need in needs)]
                if used:
                    found[component] = {offer.rpartition("/")[0] for offer in used}
        return found

    def problem(self, controller: str) -> str | None:
        """Completes the sentence "The controller behind the topic ..."."""
        if hardware := next(iter(self.inactive_hardware(controller)), None):
            return (
                f"commands the hardware {hardware}, which is not active. "
                f"Run `ros2 control set_hardware_component_state {hardware} active`."
            )
        if self._controllers.get(controller) != "active":
            return not_active(controller)
        if controller in self._chained:
            return "is chained to another controller, so it ignores its topic. Deactivate that one."
        return None


def not_active(controller: str) -> str:
    return f"is not active. Run `ros2 control switch_controllers --activate {controller}`."
