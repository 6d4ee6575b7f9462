"""Graders that are a quick function of a row and a response: `choice`, `exact`, `environment`."""
