"""A scripted model and a scripted server, for tests."""
