"""The nodes of the graphs, one to a file."""
