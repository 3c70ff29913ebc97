"""The page that shows why a run did what it did."""
