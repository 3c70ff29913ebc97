"""Search over a team's documents."""
