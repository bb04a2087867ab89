"""Random legal schedules for a GPU. Any of them must give the right result."""

import dataclasses
import random

from stridewise.schedule.gpu.resident import TEAMS, Residence
from stridewise.schedule.gpu.search import GpuSearch
from stridewise.stages.layout import Layout


def random_gpu_search(seed):
    """A search that draws each choice by this seed, and never asks the cost model."""
    rng = random.Random(f"schedule {seed}")
    pick = rng.choice

    class RandomSearch(GpuSearch):
        def layouts(self, site):
            layout = Layout(unroll=pick([1, 4, 4, 32]), in_place=pick([False, True]))
            drafts = [*self.drafts(self.stager.graph(site, layout))]
            return drafts or super().layouts(site)

        def pick(self, drafts):
            return pick(drafts)

        def pick_loop(self, ways):
            launched = [way for way in ways if not way.team]
            if len(launched) == len(ways) or rng.random() < 0.4:
                return pick(launched)
            way = pick(ways[len(launched) :])
            other = dataclasses.replace(way, team=pick(TEAMS[:4]))
            return way if Residence(other, other.team, other.batch_axes).objection() else other

    return RandomSearch
