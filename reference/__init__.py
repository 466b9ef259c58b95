"""The oracle: pure NumPy, all ranks' inputs in and all ranks' outputs out."""
