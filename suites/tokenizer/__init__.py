"""Properties of a runtime's tokenizer."""
