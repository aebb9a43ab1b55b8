"""Computes a step's gradient again, plainly, where the program's reference cannot."""
