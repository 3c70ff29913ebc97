"""Runs a file of cases against a team and scores it."""
