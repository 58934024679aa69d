"""Training on sampled tokens: their log-probabilities with a gradient, and finished requests as padded tensors."""
