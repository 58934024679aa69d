"""What Numba lacks for these kernels: views of tensors, explicit vectors, structs, and a launch on torch's threads."""
