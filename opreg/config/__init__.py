"""Reading and validating registry.yaml."""
