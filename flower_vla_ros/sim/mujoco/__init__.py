"""The simulated robots in MuJoCo: physics, joint controllers and cameras."""
