"""Benchmarks. Each verifies the results that it times."""
