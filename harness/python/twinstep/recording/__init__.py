"""Takes captured steps, and the answers of their replays, to the judge."""
