"""The `sim` world: one process, a greenlet for each rank, and a seeded scheduler."""
