"""What must hold of a step whatever its author meant, and needs no oracle (docs/laws.md)."""
