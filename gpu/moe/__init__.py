"""Mixture-of-experts: the 2-bit weight format, the expert FFN and the expert-parallel layer."""
