"""Properties that check a model's own files."""
