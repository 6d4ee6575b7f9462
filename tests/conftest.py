import os

# Engines that run inside the tests get the setting that replicas are launched with.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
