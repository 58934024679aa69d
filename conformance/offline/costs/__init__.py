"""What the `cuda` backend costs, as far as a machine without a GPU can tell: host time, instructions and start-up."""
