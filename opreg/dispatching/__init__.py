"""From one call to its plan."""
