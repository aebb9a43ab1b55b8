"""What is kept of a step that is too large to keep whole (docs/how-it-works.md)."""
