"""From options to results: which cells a run has, judging them, and its exit status."""
