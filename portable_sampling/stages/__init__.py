"""The stages between the logits and the draw. `table.py` has their order, and everything else follows from it."""
