"""GPU implementations of `oneshot.ops`: Triton kernels, and tensor code with few host synchronizations."""
