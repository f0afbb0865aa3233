"""Signals, saved filters and study files: everything that is read from or written to disk."""
