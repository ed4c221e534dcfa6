"""The properties and their inputs. Nothing here imports a runtime."""
