"""The simulator's node, spun by the test's own thread."""

from flower_vla_ros.sim.ros.node import SimNode, SimSettings


def simulator(graph, **settings):
    return graph.hosting(SimNode(SimSettings(**settings), namespace=graph.namespace))


def run_for(graph, world, simulated_s):
    end_ns = world.time_ns + simulated_s * 1e9
    graph.wait_for(lambda: world.time_ns >= end_ns)
