"""Taps on each module's inputs and outputs (docs/modules.md)."""
