"""Properties of a running model: its logits, caches and generation."""
