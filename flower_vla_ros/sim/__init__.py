"""Two simulated robots, their tasks and experts. `tasks` imports no simulator."""
