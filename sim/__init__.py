"""The testbench. Ranks import this package too, so it loads nothing until asked."""
