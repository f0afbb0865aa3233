"""The release number, for the package metadata, reports and saved results."""

__version__ = "0.2.0"
