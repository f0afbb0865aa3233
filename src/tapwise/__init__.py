"""Adaptive filtering: learn an unknown system from its input and output, sample by sample."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi and load on first use, since Numba is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
