"""Checks that a conversion, a quantization or a merge is still the model that it came from."""
