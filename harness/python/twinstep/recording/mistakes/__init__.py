"""What is legal and almost never meant, one kind in each file (docs/reference/causes.md)."""
