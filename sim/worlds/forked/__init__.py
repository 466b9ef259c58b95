"""Real processes joined by torch's Gloo over loopback, forked from one that has imported torch.

A fresh set of ranks then takes a tenth of a second, where importing torch takes several.
"""
