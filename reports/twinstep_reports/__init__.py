"""Turns Twinstep's results into one HTML page. See docs/reference/results.md."""
