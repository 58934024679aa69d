"""The parts of `screen_logits`: the two kinds of product, the ranges, and the choice of logits to compute."""
