"""One file per node, named after it. A node takes its agent's scope and state, and returns an update."""
