"""What the nodes stand on: an agent's scope, and the decorators around its calls."""
