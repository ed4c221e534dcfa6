"""Model folders and GGUFs for the `files` runtime: a healthy one, its variants, and its faults."""
