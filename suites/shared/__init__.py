"""Code that several suites use. The suite folders do not import each other."""
