"""Data-parallel training. `shardcheck.training` is its public face."""
