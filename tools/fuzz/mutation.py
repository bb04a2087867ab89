"""Variants of a program, made by changing a few of the random choices that wrote it.

A generator makes a valid program from any choices at all. So a variant is valid too, and it
usually keeps whatever made its parent reach a rare rule.
"""

import contextlib
import contextvars
import random

RATES = 0.02, 0.05, 0.05, 0.15  # the shares of choices that one mutation may draw afresh

_mutations = contextvars.ContextVar("mutations", default=())


@contextlib.contextmanager
def mutated(mutations):
    """Generators write a variant meanwhile. Each mutation is a seed for what it changes."""
    token = _mutations.set(mutations)
    try:
        yield
    finally:
        _mutations.reset(token)


class Choices(random.Random):
    """The seed's own choices, each of which the mutations may overrule in turn."""

    def __init__(self, seed):
        super().__init__(seed)
        others = [random.Random(f"mutation {x}") for x in _mutations.get()]
        self._others = [(x, x.choice(RATES)) for x in others]

    def _overruled(self, value, afresh):
        for other, rate in self._others:
            is_hit, fraction = other.random() < rate, other.random()
            value = afresh(fraction) if is_hit else value
        return value

    def getrandbits(self, k):
        """Defining this keeps `Random` from making whole numbers out of `random`."""
        return super().getrandbits(k)

    def random(self):
        return self._overruled(super().random(), lambda fraction: fraction)

    def choice(self, options):
        return self._overruled(super().choice(options), lambda x: options[int(x * len(options))])

    def randint(self, low, high):
        return self._overruled(
            super().randint(low, high), lambda x: low + int(x * (high + 1 - low))
        )
