"""Runs cases against a team, and judges each turn in code."""
