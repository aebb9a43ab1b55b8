"""Sees what a training loop does, and changes no number of it."""

import torch

if [int(each) for each in torch.__version__.split(".")[:2]] < [2, 5]:
    raise ImportError(f"Twinstep needs PyTorch 2.5 or later, and this is {torch.__version__}")
