"""Intel's compilers, and a simulator for their output."""
