"""Sees what a training loop does, and changes no number of it."""
