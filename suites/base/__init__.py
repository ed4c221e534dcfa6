"""Properties that compare a model with the base model that it was derived from."""
