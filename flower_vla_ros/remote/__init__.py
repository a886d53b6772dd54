"""The robot's side of a policy server: the client and the wire format. It imports no model code."""
