"""What users write: teams, plans and settings."""
