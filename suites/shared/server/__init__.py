"""Code for testing a server that runs the scripted model."""
