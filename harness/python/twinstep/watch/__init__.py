"""Hooks into PyTorch, which see what a training loop does and change no number of it."""
