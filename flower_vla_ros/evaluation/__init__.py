"""Measures a policy: success rates in simulation, and errors against a recording."""
