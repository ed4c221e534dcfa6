"""The properties and their inputs. Nothing here imports or names a runtime."""
