"""What is legal and almost never meant, one kind in each file (docs/laws.md)."""
