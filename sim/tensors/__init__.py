"""Checking ops on distributed tensors, whose outputs are assembled as the subject claims."""
