"""Tools and thinking: the prompt that they make, and what a server parses of an answer."""
