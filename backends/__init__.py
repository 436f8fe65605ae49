"""The built-in backends. registry.yaml names each one, and it is imported on first use."""
