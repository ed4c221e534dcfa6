"""Properties of the prompts that a runtime makes of a conversation."""
