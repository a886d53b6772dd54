"""The simulator's node, spun by the test's own thread."""

from contextlib import contextmanager

from flower_vla_ros.sim.node import Settings, SimNode


@contextmanager
def simulator(graph, **settings):
    node = SimNode(Settings(**settings), namespace=graph.namespace)
    graph.executor.add_node(node)
    try:
        yield node
    finally:
        graph.executor.remove_node(node)
        node.destroy_node()


def run_for(graph, world, simulated_s):
    end_ns = world.time_ns + simulated_s * 1e9
    graph.wait_for(lambda: world.time_ns >= end_ns)
