"""One HTTP application for any Model: a replica over an Engine, the gateway over a Fleet."""
