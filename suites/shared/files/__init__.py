"""Reads the files of a model, and states claims about them."""
