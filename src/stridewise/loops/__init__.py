"""From tiles to loop nests: fuse, plan buffers and schedule, for a target that is plain data."""

from stridewise.loops.buffers import Nests, lower
from stridewise.loops.grid import lower_grid
from stridewise.loops.plan import Plan
from stridewise.loops.planner import plan_function
from stridewise.loops.reuse import Aliases
from stridewise.loops.target import Target

__all__ = ["Aliases", "Nests", "Plan", "Target", "lower", "lower_grid", "plan_function"]
