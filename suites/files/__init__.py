"""Properties of a model's own files."""
