"""The losses that Twinstep can define: cross-entropy and DPO."""
