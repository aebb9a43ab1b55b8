"""Taps on each module's inputs and outputs (docs/how-it-works.md)."""
