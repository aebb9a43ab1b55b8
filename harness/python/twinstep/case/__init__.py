"""Makes a small case of a failure, which runs without Twinstep (docs/reference/results.md)."""
