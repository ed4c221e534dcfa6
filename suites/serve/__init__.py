"""Properties of OpenAI-protocol servers, tested with the scripted model."""
