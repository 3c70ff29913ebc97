"""What a model can call, one family to a file."""
