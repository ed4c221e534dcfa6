"""Tool calls and reasoning: how they are rendered into a prompt, and how a server parses them from output."""
