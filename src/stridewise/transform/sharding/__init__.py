"""From a function of sharded arrays to the function that each device runs on its own shards.

1. `layouts.py` says which box of an array each shard owns.
2. `boxes.py` has a rule for each op: the boxes of its operands that a box of its result needs.
3. `restriction.py` follows those rules back from a shard's results, as Halide infers its bounds.
   That gives the shard's own program, and shows how far it reads beyond its edges.
4. `segments.py` exchanges those halos, and merges the shards' programs where they are alike.
5. `collections.py` finds what all shards need and none has, such as a sum over the whole array.
6. `localizer.py` cuts a block into segments around those, and around its loops and branches.
7. `deep_halos.py` lets a loop exchange once for many trips.

With 8 rows on each of 4 shards, `y = roll(x, 1) + x` has shard 0 read rows 31 to 7 of `x`. So each
shard gets one row from the shard before it, and all then run the same three ops.
"""

from stridewise.transform.sharding.deep_halos import DeepLocalizer, HaloPrices
from stridewise.transform.sharding.layouts import Layout, Mesh, NotLocalError

__all__ = ["DeepLocalizer", "HaloPrices", "Layout", "Mesh", "NotLocalError"]
