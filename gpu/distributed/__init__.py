"""Distributed tensors. `shardcheck.dist` is their public face."""
