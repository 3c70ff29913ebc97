"""Model endpoints, and every way in which providers differ."""
