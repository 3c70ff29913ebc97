"""Specialists that run in the background, and the plans that order them."""
