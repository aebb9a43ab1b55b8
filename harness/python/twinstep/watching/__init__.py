"""Stays on in a real run, and changes none of its numbers (docs/watching.md)."""
