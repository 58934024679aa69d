"""Launching, addressing and noise, for every kernel."""
