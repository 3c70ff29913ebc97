"""State and wiring: the agent loop, the workflow and Studio's entry points."""
