"""Random legal schedules. Any of them must give the right result."""

import dataclasses
import math
import random

from stridewise.ir import ops
from stridewise.schedule.buffers.reuse import overwrite_carries
from stridewise.schedule.fusion import OpenGroup
from stridewise.schedule.fusion_cost import Foresight
from stridewise.schedule.owners import most_owners
from stridewise.schedule.plan import Loop
from stridewise.schedule.search import Search
from stridewise.schedule.tiling import Tilings
from stridewise.stages.layout import Layout, Sharing, Storage


def random_search(seed):
    """A search that draws each choice by this seed, and never asks the cost model."""
    rng = random.Random(f"schedule {seed}")
    pick = rng.choice
    # Some schedules also make choices that the search would never propose.
    odd = random.Random(f"odd choices {seed}")
    fuses_anything, flips = odd.random() < 0.4, odd.choice([0, 0, 0.1, 0.4])
    rows = random.Random(f"loops over rows {seed}")

    joins, lights = random.Random(f"joins {seed}"), random.Random(f"lights {seed}")
    stored = random.Random(f"storage {seed}")
    share_stored = stored.choice([0, 0, 0.5])

    def some_storage(shapes):
        shapes = sorted({shape for shape in shapes if math.prod(shape) > 1})
        return tuple(storage(x, stored) for x in shapes if stored.random() < share_stored)

    lists, lines = random.Random(f"lists {seed}"), random.Random(f"lines {seed}")

    sharers = random.Random(f"owners {seed}")

    def storage(shape, rng=rng):
        axes = []
        for extent in shape:
            inner = rng.choice([1, *(n for n in range(2, extent) if extent % n == 0)])
            axes += [extent // inner, inner] if inner > 1 and rng.random() < 0.4 else [extent]
        return Storage(shape, tuple(axes), tuple(rng.sample(range(len(axes)), len(axes))))

    class RandomJudge(Foresight):
        def suits(self, group, stage, *, per_row):
            is_odd = fuses_anything and odd.random() < 0.9
            return is_odd or super().suits(group, stage, per_row=per_row)

        def pays(self, group, stage):
            return rng.random() < 0.9

    class RandomSearch(Search):
        blocks_last = False

        def layouts(self, site):
            layout = Layout(
                unroll=pick([1, 4, 32, 32]),
                merge=pick([1, 1, 1, 8, 40]),
                reduced_rows=pick([2, 5, 32]),
                in_place=pick([False, True]),
                by_parts=pick([False, False, True]),
                scatters=self.scatters(site),
                lines_last=lines.random() < 0.5,
                shares_passes=stored.random() < 0.5,
                running_totals=lists.random() < 0.4,
                values=some_storage(x.shape for op in site.block.ops for x in op.results),
            )
            for each in layout, dataclasses.replace(layout, unroll=1):
                if drafts := [*self.drafts(self.stager.graph(site, each))]:
                    draft = pick(drafts)
                    return [draft, *self.in_line_tiles(draft)]
            raise AssertionError("with no axis unrolled, no block has too much code")

        def scatters(self, site):
            methods = ["copies"] if self.target.gpu else ["copies", "runs", "ranges"]
            found = (op for op in site.block.ops if op.kind is ops.scatter and op.operands[2].shape)
            return tuple(
                Sharing(op.operands[2].shape[0], op.results[0].shape, **{method: pick([2, 3, 8])})
                for op in found
                for method in rng.sample(methods, pick([0, 1, len(methods)]))
            )

        def batch(self):
            return pick([0, 1, 3, 20])

        def line_tiles(self):
            return lines.sample([1 << 10, 1 << 12, 1 << 14, 1 << 20], 2)

        def conversions(self, plan):
            loops = [step for step in plan.steps if isinstance(step, Loop)]
            shapes = sorted({carry.shape for loop in loops for carry in loop.writes})
            carries = tuple(storage(s) for s in shapes if math.prod(s) > 1 and rng.random() < 0.6)
            return carries, some_storage(array.shape for loop in loops for array in loop.reads)

        def pick(self, drafts):
            return pick(drafts)

        def judge(self, needs, around):
            return RandomJudge(self.target.most_nests)

        def keeps(self, source, recomputed=()):
            usual = super().keeps(source, recomputed)

            def keeps(value):
                is_small = len(value.demands) < 8  # or else the code could grow without bound
                return usual(value) != (is_small and odd.random() < flips)

            return keeps

        def repeats(self, later):
            share = lists.choice([0, 0.5, 1])
            return [stage for stage in later.candidates if lists.random() < share]

        def packs(self, packing):
            return lists.random() < 0.7

        def finish(self, open_group, schedule, around):
            fission = pick([0, 0, 2])
            group = open_group.finish(fission)
            group.schedule = schedule
            if isinstance(open_group, OpenGroup):
                group.schedule = dataclasses.replace(
                    schedule,
                    fission=fission,
                    nontemporal=pick([False, True]),
                    prefetch=pick([False, True]),
                    specialize=rng.random() < 0.8,
                    join=joins.random() < 0.7,
                    is_light=lights.random() < 0.4,
                )
                self.tile(group, around)
            return group

        def jam_fronts(self, function):
            """The search jams nearly every reduction of rows, and a jammed nest joins no other."""
            if random.Random(f"jams {seed}").random() < 0.4:
                super().jam_fronts(function)

        def tile(self, group, around):
            tilings = Tilings(group)
            if tilings.may_jam and rng.random() < 0.4:
                jam, axis = pick([2, 2, 3, 4]), rng.randrange(len(group.extents) - 1)
                group.schedule = dataclasses.replace(group.schedule, jam=jam, jam_axis=axis)
            if group.is_banded:
                group.schedule = dataclasses.replace(group.schedule, band=pick([1, 5, 24, 96]))
            tile = tuple(
                rng.randint(halo + 1, min(extent, pick([halo + 4, extent])))
                if cuttable and halo < extent and rng.random() < 0.6
                else extent
                for extent, halo, cuttable in zip(
                    group.extents, group.halos, tilings.cuttable, strict=True
                )
            )
            tile = tile if tilings.keeps_order(tile) else group.extents
            tile, grain = tilings.by_runs or (tile, tilings.grain(tile, 1) * pick([0, 1, 1, 2]))
            owners = min(most_owners(group), sharers.choice([1, 1, 2, 3, 8]))
            group.schedule = dataclasses.replace(
                group.schedule, tile=tile, grain=grain, owners=owners
            )
            return 0.0

        def refine(self, group):
            group.schedule = dataclasses.replace(
                group.schedule,
                lookahead=rows.choice([0, 1, 3, 16]),
                unroll=tuple(rows.choice([1, 2, 2, 4]) for _ in group.nests),
                interleave=rows.choice([1, 2, 3, 4]),
            )

        def overwrite(self, body):
            overwrite_carries(body, is_wanted=rows.random() < 0.6)

        def time_blocks(self, loop, single):
            depths = [depth for depth in self.depths(loop, single) if depth <= 4]
            deep = depths and rng.random() < 0.7 and self.with_depth(loop, single, pick(depths))
            return deep or [single]

    return RandomSearch
