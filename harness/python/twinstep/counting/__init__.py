"""Counts the FLOPs of any model, by the operators that it runs."""
