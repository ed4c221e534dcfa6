"""Properties of the prompts that a runtime builds from chat messages."""
