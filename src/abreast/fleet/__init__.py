"""Replicas of a model behind one queue."""

from abreast.fleet.fleet import Fleet
from abreast.fleet.settings import FleetSettings

__all__ = ["Fleet", "FleetSettings"]
