"""Watching what a call does besides its result: launches, syncs and graph replay."""
