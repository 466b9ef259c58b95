"""Standalone scripts that show a finding: they exit 1 while the fault is there, and then 0."""
