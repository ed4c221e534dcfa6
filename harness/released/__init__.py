"""The import paths of documented names that have moved. Each module here also loads as `harness.MODULE`."""
