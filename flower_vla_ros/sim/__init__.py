"""Two simulated robots, their tasks and experts. `scenes` imports no simulator."""
