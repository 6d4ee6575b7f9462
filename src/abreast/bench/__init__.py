"""Throughput and latency of a fleet or a server, counted from what came back."""
