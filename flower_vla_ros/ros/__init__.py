"""The policy node, its inputs and its outputs: wiring around `control`."""
