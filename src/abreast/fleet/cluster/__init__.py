"""Replicas on a Ray cluster. Ray places and supervises them, and carries no request."""
