"""Adapters for other harnesses. Each needs the extra of its name, so none is imported here."""
