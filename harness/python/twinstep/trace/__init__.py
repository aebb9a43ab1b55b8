"""Writes the trace format (docs/traces.md)."""
