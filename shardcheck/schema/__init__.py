"""Frozen, validated values that every other package shares. No tensor arithmetic lives here."""
