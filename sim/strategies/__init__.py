"""Hypothesis strategies.

They draw a structure and a seed for the values, and they make the same number of draws whatever
comes up, so that shrinking one choice never changes the meaning of the next.
"""
