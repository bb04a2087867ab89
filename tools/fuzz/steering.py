"""What a campaign has reached so far, and which program to try next so as to reach what lags."""

import random
from collections import Counter, defaultdict

from fuzz.routes import route_of
from fuzz.worker import Case

GOAL = 100  # firings of each rule and pass
STEERED = 0.8  # the share of programs that are variants of one that reached a rare rule
QUICKEST = 0.05  # seconds. A program that takes less is not preferred for that


class Coverage:
    def __init__(self):
        self.firings, self.checked = Counter(), Counter()
        self.programs = defaultdict(list)  # for each rule or pass: each case, and its seconds
        self.seconds = Counter()  # by route
        self._explored = Counter()  # the same, for programs that are not variants

    def add(self, case, verdict):
        self.seconds[case.route] += verdict.seconds
        self._explored[case.route] += 0 if case.mutations else verdict.seconds
        for name, (fired, checked) in verdict.firings.items():
            self.firings[name] += fired
            self.checked[name] += checked
            self.programs[name] += [(case, verdict.seconds)] * bool(fired and not verdict.is_fault)

    def steered_case(self, seed, routes):
        """Each route is tried once. Then a rare rule gets a variant of a program that reached it.

        Programs that are not variants are shared among the routes partly by their weights, and
        partly so that each route gets as much time as any other. Only they find a rule first,
        so there are more of them for as long as some rule has never fired.
        """
        rng = random.Random(f"steering {seed}")
        reached = [name for name, cases in self.programs.items() if cases]
        share = STEERED if len(reached) == len(self.programs) else STEERED / 2
        if not reached or any(x not in self.seconds for x in routes) or rng.random() > share:
            neglected = min(routes, key=lambda x: self._explored[x])
            is_first = neglected not in self.seconds
            return Case(neglected if is_first or seed % 2 else route_of(seed, routes), seed)
        (name,) = rng.choices(reached, [*map(self._need, reached)])
        cases, seconds = zip(*self.programs[name], strict=True)
        (parent,) = rng.choices(cases, [max(x, QUICKEST) ** -3 for x in seconds])
        # The passes alone are the quickest way to any rule that they hold.
        quicker = f"{parent.route.partition('/')[0]}/passes"
        route = quicker if quicker in routes and rng.random() < 0.15 else parent.route
        return parent._replace(route=route, mutations=(*parent.mutations, seed))

    def _need(self, name):
        """Many firings in one program show less than as many programs do."""
        return (len(self.programs[name]) + 20) ** -3 * (1000 if self.firings[name] < GOAL else 1)

    def lines(self):
        yield f"{'rule or pass':50} {'programs':>8} {'firings':>8} {'checked':>8}"
        for name, cases in sorted(self.programs.items()):
            yield f"{name:50} {len(cases):8} {self.firings[name]:8} {self.checked[name]:8}"
        rare = [name for name in sorted(self.programs) if self.firings[name] < GOAL]
        yield f"\n{len(rare)} of {len(self.programs)} fired fewer than {GOAL} times"
        yield from (
            f"  {name}: {self.firings[name]}" for name in sorted(rare, key=self.firings.get)
        )
