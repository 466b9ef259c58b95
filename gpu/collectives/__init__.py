"""The collectives, each a generator of steps over point-to-point messages."""
