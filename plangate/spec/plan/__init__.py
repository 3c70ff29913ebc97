"""The workflow format: one model, read from every spelling."""
