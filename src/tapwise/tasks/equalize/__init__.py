"""Blind and trained equalisation of linearly modulated signals."""

from tapwise.tasks.equalize.result import Equalization
from tapwise.tasks.equalize.stream import Equalizer
from tapwise.tasks.equalize.task import equalize

__all__ = ["Equalization", "Equalizer", "equalize"]
