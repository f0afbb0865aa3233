"""Peers. Each function takes ``(x, d, taps, ...)`` and makes a job that returns a result."""
