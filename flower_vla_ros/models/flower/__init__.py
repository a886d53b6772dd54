"""FLOWER: a Florence-2 encoder that conditions a flow transformer over a chunk of actions."""
