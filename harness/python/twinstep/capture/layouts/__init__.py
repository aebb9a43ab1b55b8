"""How a model is spread over ranks, and how its tensors are made whole again."""
