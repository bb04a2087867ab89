"""Random legal schedules for a GPU. Any of them must give the right result."""

import dataclasses
import random

from stridewise.schedule.gpu.kernels import march_of, objection, variants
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

        def loops(self, plain):
            (single,), resident = plain.time_blocks, self.resident(plain)
            depths = [depth for depth in self.depths(plain, single) if depth <= 4]
            if resident and rng.random() < (0.3 if depths else 0.6):
                way = pick(resident)
                other = dataclasses.replace(way, team=pick(TEAMS[:4]))
                yield way if Residence(other, other.team, other.batch_axes).objection() else other
                return
            deep = depths and rng.random() < 0.8 and self.with_depth(plain, single, pick(depths))
            yield dataclasses.replace(plain, time_blocks=deep or [single])

        def pick_kernel(self, group, *, must_march):
            if (march := march_of(group.stages)) and (must_march or rng.random() < 0.5):
                rows, (fronts, *halos) = pick([1, 2, 3]), march.halos
                widths = [x.width + rng.randint(1, pick([3, 12, 40])) for x in halos]
                widths[0] += -widths[0] % rows
                tile = (pick([fronts.width + 2, 9, 100]), *widths)
                schedule = dataclasses.replace(group.schedule, tile=tile, points=rows)
                if not objection(group, schedule):
                    return schedule
            if (others := [*variants(group)]) and rng.random() < 0.7:
                return pick(others)
            return super().pick_kernel(group, must_march=must_march)

    return RandomSearch
