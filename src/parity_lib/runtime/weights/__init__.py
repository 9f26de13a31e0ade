"""Reading checkpoints' tensors, and comparing them."""
