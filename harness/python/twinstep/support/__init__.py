"""What all parts need of PyTorch and of Python."""
