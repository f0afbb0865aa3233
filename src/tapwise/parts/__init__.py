"""The components of gradient filters, each a frozen dataclass with plain methods.

    w += rate * gain(w) * score(e) * conj(u) / norm - sum of pull(w)

`tapwise.parts.protocols` lists the methods of each role, and the inputs that they may request.
"""

from tapwise.parts import followers, gains, losses, penalties, steps

__all__ = ["followers", "gains", "losses", "penalties", "steps"]
