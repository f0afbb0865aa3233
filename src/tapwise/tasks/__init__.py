"""Whole jobs on recordings: identify a system, cancel an echo or an interference."""
