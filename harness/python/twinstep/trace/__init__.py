"""Writes the trace format (docs/reference/traces.md)."""
