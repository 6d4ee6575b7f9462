import os

# Tests share the cores among many processes, where spinning OpenMP threads would starve the rest.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
