"""Stays on in a real run, and changes none of its numbers (docs/guides/watch-a-run.md)."""
