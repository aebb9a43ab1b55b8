"""Evidence on each module, from its own inputs (docs/how-it-works.md)."""
