"""Drives a server that runs the scripted model."""
