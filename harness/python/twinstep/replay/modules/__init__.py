"""Evidence on each module, from its own inputs (docs/modules.md)."""
