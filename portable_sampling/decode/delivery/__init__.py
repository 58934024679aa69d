"""Bringing each step's output to the host, without a wait."""
