"""Wiring: the agent loop, teams and workflows as graphs, and Studio's entry points."""
