"""The registry: it finds the backends, selects one for each op, and plans the calls that they serve."""
