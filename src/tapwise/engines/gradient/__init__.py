"""The engine for algorithms that are composed of a loss, a gain, a step rule and penalties."""
