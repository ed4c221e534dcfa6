"""results.json and all that is drawn from it."""
