"""Work on one row of logits: a pass that finds each tile's maximum, and then only the tiles that matter."""
