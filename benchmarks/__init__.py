"""Speed and accuracy beside the peers. Run ``make bench``, or ``python -m benchmarks NAME``."""
