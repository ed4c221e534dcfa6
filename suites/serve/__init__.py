"""OpenAI-protocol servers, judged with the scripted model."""
