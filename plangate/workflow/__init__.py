"""Workflow steps, as items and gates for the one loop, and what they leave in their run's folder."""
