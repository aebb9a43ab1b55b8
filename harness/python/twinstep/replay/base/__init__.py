"""Runs a plain script as the oracle of another: `check --base`."""
