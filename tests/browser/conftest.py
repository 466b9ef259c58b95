import importlib.util

# `make test-browser` installs Playwright and runs these.
collect_ignore_glob = [] if importlib.util.find_spec("playwright") else ["test_*.py"]
