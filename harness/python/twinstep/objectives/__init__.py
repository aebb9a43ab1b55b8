"""Finds out what a step minimized, from the gradient at the model's outputs."""
