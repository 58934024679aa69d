"""The stages between the logits and the draw. `table.py` lists them in the order in which they run."""
