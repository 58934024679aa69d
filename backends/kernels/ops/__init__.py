"""The single ops."""
