"""What runs in each step, and in which pages. No tensors and no I/O."""
