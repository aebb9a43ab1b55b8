"""What must hold whatever the author meant, and needs no oracle (docs/reference/causes.md)."""
