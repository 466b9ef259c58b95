import importlib.util

# torch is optional. `make test-torch` installs it and runs these.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
