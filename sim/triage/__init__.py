"""From failing cases to distinct findings: what sets each off, and which are one fault."""
