"""Workflow steps as data for the agent loop, and the run folder that they fill."""
