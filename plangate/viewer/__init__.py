"""The page that shows why a run did what it did: `server.serve` and `page.export`. `run.Run` reads the record."""
