"""Running the cases, in a worker process that may crash."""
