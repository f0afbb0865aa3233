"""Compiled loops that run algorithms, and the state that they keep between calls."""
