"""The folders that an agent may touch, and the commands that it runs there."""
