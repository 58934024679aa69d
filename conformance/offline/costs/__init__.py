"""What the Triton backends cost, as far as a machine without their chips can tell: host time, counts and start-up."""
