"""Watches an output's listeners without a policy node."""

from flower_vla_ros.ros.listeners import ControllerGraph, Listeners


def watching(graph, profile, output):
    """A function that polls, and returns the first problem with the output's listeners, or an empty string."""
    shared = ControllerGraph(graph.node, profile, lambda: None)
    listeners = Listeners(shared, output, graph.node.resolve_topic_name(output.topic))

    def problem():
        listeners.poll()
        return next((found.message for found in listeners.problems()), "")

    return problem
