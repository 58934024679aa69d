"""The ops that begin and end a decode step."""
