"""What changed between a model and the one that it was made from."""
