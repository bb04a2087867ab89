"""The table of limits: every threshold of the middle end, each with its reason.

No limit decides whether a rewrite is right. Past a limit, a program keeps its plainer form and
still runs. Facts about a machine are in `target.py`, and so are the prices of the cost model.
"""

# Python's stack ----------------------------------------------------------------------------------

# Analyses recurse through the ops behind a value, the atoms of an index and the terms of a view.
# They stop at this depth.
DEEPEST_RECURSION = 48
DEEPEST_TERM = 80  # A value is not inlined if that would nest a formula more deeply than this.
DEEPEST_NEST = 150  # Lowering recurses through all the formulas of one nest, to this depth.

# The time for analysis ---------------------------------------------------------------------------

# A search for one fact gives up after this many ops or guesses, as it is repeated for many ops.
LONGEST_SEARCH = 100
LARGEST_EXPRESSION = 400  # An index that is recovered with more atoms than this becomes a lookup.
LARGEST_INDEX = 1000  # An index with more atoms than this is not composed with another.
LARGEST_MERGED_INDEX = 200  # Two reads become one only if its index has at most this many atoms.
LARGEST_VIEW = 160  # A view of more terms becomes a func, so that composing cannot multiply them.
LARGEST_FOLDED = 1 << 16  # A constant of up to this many elements is computed, to fit a formula.
LONGEST_RING = 64  # The analysis of a ring visits every level in every phase.
MOST_PIECES = 40  # A box is split into at most this many pieces, to make an index affine on each.
MOST_COMPARED = 3  # A combiner's comparisons are enumerated for this many tiles; cases multiply.
MOST_GUESSES = 4  # Each guess at the batch axis of a single carry costs a pass over a loop's body.
# The search for slices that equal a gather, or a scatter, tries this many forms.
MOST_READ_ATTEMPTS, MOST_WRITE_ATTEMPTS = 600, 24

# The size of the code ----------------------------------------------------------------------------

# At most this many cases get code of their own: the parts of an area, the updates that land on one
# element, the taps of a window, or the bins of a histogram.
MOST_CASES = 16
LONGEST_UNROLLED = 32  # An axis of up to this many places may be unrolled, with code for each.
MOST_UNROLLED = 81  # Several axes may be written out up to this many places, as four axes of 3 are.
MOST_FIELDS = 200  # A flat buffer is cut into at most this many fields, each with its own code.
# A stage has code for this many kinds of row, and a row has loops for this many stretches. The
# code grows with their product.
MOST_ROW_VERSIONS, MOST_STRETCHES = 3, 4
# Unrolling is given up once it has made this many fields for each func. A small block may still
# have `BUDGET_A_PLACE` for each place along the longest unrolled axis.
MOST_GROWTH, BUDGET_A_PLACE = 12, 80
# A loop's body is copied at most so many times, up to so many ops. The scheduler seldom fuses more.
MOST_COPIES, MOST_COPIED_OPS = 12, 800
# A loop over stages, such as those of a Runge-Kutta step, may become this many ops if it has few
# trips or an arm for each trip, since little code is then duplicated.
MOST_OPS_OF_STAGES = 8000
# A pointwise loop is written out up to so many ops on large arrays. Beyond that, the passes over
# memory that it saves are little beside the arithmetic.
MOST_POINTWISE = 200
# A Python loop that JAX has unrolled into fewer ops is quick to compile as it is, and fuses more.
FEWEST_REROLLED = 512
MOST_SLICING_OPS = 120  # A gather or a scatter is replaced by at most this many ops.
FEW_PIECES = 4  # This many slices, laid side by side, are simpler than any other form of a gather.
LARGEST_FORMULA = 400  # The loop of a formula with more terms than this is not unrolled.
# A formula of at most this many operations may be copied into any number of readers. Copies of a
# larger one take too long to compile, even where they seldom run.
CHEAP = 8
MOST_FREE_OPS = 4  # A view may apply this many operations that cost nothing beside its loads.
# Matrices are unrolled up to these numbers of rows or columns. The code grows with the cube of that
# number, and the swaps of LU make it eight times as large. Only a large batch repays the seconds
# that the larger sizes take to compile.
LARGEST_UNROLLED, LARGEST_BATCHED_LU, LARGEST_BATCHED = 8, 12, 16
# On a CPU a matrix with more rows has a routine. That does not fuse with its neighbours, but does
# enough work to repay their passes over memory, and compiles in the same short time at any size.
LARGEST_FUSED, LARGEST_FUSED_COMPLEX = 6, 4
LARGEST_RADIX = 16  # A butterfly of an FFT is written out up to this many points.
MOST_FOLDS = 6  # A line of an FFT is tried as this many matrices and their transposes.
LONGEST_CHIRP = 1 << 16  # Bluestein's method puts tables of six times a length into the code.
LARGEST_SELECTING_WINDOW = 256  # The gradient of a pooling window has code for each element.
# Doubling a loop of XLA's makes up to three copies of its body, so only this many may be nested.
MOST_NESTED = 2
OVERRUN = 2  # Code that would take this many times its budget is far too slow to compile.
# A tile kernel is compiled again for batches of at least this many blocks, in a grid of at least
# that many. Less would not repay the compilation.
SMALLEST_BATCH, FEWEST_BLOCKS = 8, 256

# Numbers -----------------------------------------------------------------------------------------

SAFE_RANGE = 1 << 48  # Sums of a few multiples of such numbers cannot overflow an i64.
# An index such as `i % 5` is periodic only until `i` wraps round, which a 32-bit counter that
# starts near 0 cannot do in this many trips. A loop that slices a large carry, as a ring of time
# levels does, makes any further trips in a second `for`.
SAFE_TRIPS = 1 << 30
# A power x ** n that is multiplied out gathers about n rounding errors, each of half a unit in the
# last place. This many keep it as accurate as the other elementary functions.
MOST_ROUNDINGS = 8
# An iteration for singular values, or for one eigenvalue, has failed after this many sweeps. That
# is LAPACK's limit.
MOST_SWEEPS = 30
# `eigh` and `svd` take up to this many rows. Beyond that, LAPACK's methods take so much less work
# than Jacobi's that lanes do not make up for it, and the scaling of f32 leaves too little room.
LARGEST_SPECTRUM = 32
LONGEST_CHAIN = 9  # At most this many terms are added in sequence, each waiting for the last.
LONGEST_LOOP = 32  # At most this many trips add to one total of floats, to limit rounding errors.
# A register tile adds at most so many products in sequence, and then starts afresh. It cuts no sum
# of up to `SHORT_RUN`.
LONGEST_RUN, SHORT_RUN = 128, 24
# A vectorized run of a list is summed this many bytes at a time. Runs are often too short to fill
# wider vectors, and a fixed step fixes the order of their sums.
RUN_STEP = 32

# Memory ------------------------------------------------------------------------------------------

LARGEST_LOCAL = 256  # An array of up to this many bytes lives on the stack, and so in registers.
# Copying this many bytes costs next to nothing. So a smaller array is not updated in place, and a
# smaller constant goes into the code.
SMALL_ARRAY = 4096
# A value counts as far smaller than one that is this many times its size. No rewrite of a gather or
# a scatter makes a tile that is so much larger than the op's own, or than `SMALL_TILE` elements.
FAR, SMALL_TILE = 8, 256
LARGEST_MATRIX = 64  # Our factorizations are not blocked, so a matrix has at most this many rows.
SORTED_CHUNK = 1 << 15  # This many elements stay in a cache through several rounds of a sort.
# The largest value of a strip of trips has at most this many bytes. Whatever is not fused away then
# stays in a shared cache, and a strip still has enough work to share among threads.
LARGEST_STRIP = 32 << 20
MOST_PARTIALS = 1 << 24  # A reduction's blocks grow to keep its partial results within this count.
# Padding is the ratio of the lanes in a list's layout to its entries. Few lists would fit with less
# than the least, so no code is made to try. The most padding bounds the memory.
LEAST_PADDING, MOST_PADDING = 1.25, 2
SPARE_BYTES = 256  # This many bytes after each private copy keep it off the next one's cache lines.
PARTIAL_TOTALS = 1024  # A thread's table of atomic updates has this many entries, to fit its cache.
KEPT_FRONTS = 8  # A row that was read is sure to stay in the cache for this many fronts.
MOST_SHARES = 4  # At most this many nests prefetch one row, as each spends an instruction a vector.
MOST_FORECASTS = 64  # A thread's memory has records for this many accesses that are forecast.
# A row needs this many bytes to bypass the cache. One that continues the row before needs only two
# lines. Any other begins and ends in partial lines, which must be a small share of it.
SHORTEST_SERIES_ROW, SHORTEST_LONE_ROW = 128, 2048
WIDE_ROW = 16 << 10  # A row of a batch of blocks has several pages, for the hardware's prefetchers.

# Vectors -----------------------------------------------------------------------------------------

# This many elements fill a vector on any machine. An op on fewer takes as long as an op on one
# number, and an axis that is shorter gains nothing from running in the lanes.
LANES = 16
WIDEST = 4 * LANES  # The longest vector that we emit has this many lanes. LLVM cuts it up.
ROW_UNIT = 2 * LANES  # A row is cut at multiples of this, so that its vectors stay aligned.
FEWEST_BATCHED = LANES  # A strip of fewer trips fills no vector, and has little else to gain.
SHORT_ROW = 4  # A last axis this short fills no vector, so it is taken for the fields of a record.
TINY = SHORT_ROW**2  # An array of this many elements is a small matrix, and is unrolled whole.
SHORTEST_ROW = 12  # A shorter period is served better by a pattern of lanes than by an axis.
LONG_ROW = 128  # A row of fewer elements spends more on its two ends than in its loop.
LARGE = 1024  # A value of fewer elements repays no layout of its own, and no longer code.
# A row that is partly outside an array is split there if it has this many vectors. In a shorter
# one, masks on every vector cost less than three loops.
FEWEST_SPLIT = 16
WIDEST_EDGE = 8  # A box with no more rows than this is an edge, for which slow code is acceptable.
SPARSE = 64  # A reader that asks for one in this many elements, such as an edge, adds no real work.
RARE = 32  # Accessing one element by its index takes as long as a vectorized pass over this many.
WIDEST_GAP = 8  # If lanes are at most this far apart, loading the gaps too beats loading each lane.
MOST_BASES = 4  # A vector is made of loads from this many base addresses, or else gathered.
LEAST_TURNED = 8  # A transpose is done in registers if both its axes have this many elements.
FEW_FIELDS = 8  # A record of so many fields is still updated as one vector.
FEWEST_TRANSPOSED = 12  # Records of this many fields are transposed to be stored, and not blended.
LONGEST_RECORD = 16  # This many fields of 4 bytes fill a cache line.
SHUFFLED_BYTES = 16  # Shuffles are cheap within this many bytes, so a lane loads no more at once.
CHAINS = 4  # This many independent chains hide the latency of an addition, or of a store and load.
SHORT_FORMULA = 16  # With fewer operations for each element, a sum would wait for its additions.
BATCH_VECTORS = 32  # A tile of a batch has this many vectors, to repay its loops and yet fit in L1.
TILE_ROWS = 6  # A register tile of this many rows is about square, which spares the most loads.
WIDEST_PANEL = 4  # A panel of more vectors than this seldom stays in the nearest cache.
# A group with a contraction moves down by one of these numbers of rows at once. Register tiles of
# most heights divide them. A narrow band keeps rings small, and a wide one repays packing.
BANDS = (24, 96, 384)
# A long sum of products is cut into blocks of this many, whose factors stay in a core's cache.
SUMMED_BLOCK = 256
# A butterfly of a larger prime takes time in its square. Bluestein's method is faster beyond the
# second limit, or beyond the first if there are too few lines to fill vectors. It is less accurate.
LARGEST_LONE_PRIME, LARGEST_PRIME = 37, 127
SUMS_AT_ONCE = 3  # That butterfly makes this many pairs of results at once, in twelve registers.
MOST_TILE_VECTORS = 8  # A row of an FFT's tile has at most this many vectors, a few cache lines.
MOST_DOTTED = 2  # An `mma` with at most this many columns is computed as dot products.

# Sorts -------------------------------------------------------------------------------------------

SHORTEST_RADIX_SORT = 96  # A shorter row is sorted faster by a network, with a batch in its lanes.
# A `top_k` of at least so many, from a row of at least that many, is found faster by splitting the
# row into buckets than by a pass for each.
FEWEST_SELECTED, SHORTEST_SELECTED_ROW = 8, 2048
WIDEST_DIGIT = 10  # The counters for a digit of this many bits leave most of L1 to the elements.
SMALLEST_BUCKET = 256  # A bucket needs about this many elements to repay the setting up of a sort.
ROWS_A_THREAD = 4  # With fewer rows than this for each thread, the threads share every row.
# Among n even keys, few agree in this many more than their first log2(n) bits. Floats are uneven,
# as most of their exponents are rare, so a row that has not been split needs more.
SPARE_BITS, SPARE_BITS_OF_A_ROW = 4, 12

# Loops and threads -------------------------------------------------------------------------------

# Cost models assume this many trips where only run time knows the count. It is enough for a loop's
# body to outweigh what comes before and after the loop.
UNKNOWN_TRIPS = 100
# A loop needs this many trips to gain from blocking in time, or to make up for the longer ends of
# an unrolled body. Fewer trips are written out.
FEW_TRIPS = 4
MOST_UNPOLLED = 1 << 16  # An innermost loop this short ends in a millisecond, and need not poll.
LEAST_TILES = 8  # A batch has at least this many tiles, so that threads can share them evenly.
# Work is handed out in this many shares for each thread. Then a slow share keeps no thread waiting
# for long, and asking for the next one takes no time to speak of.
TASKS_A_THREAD = 32
# On the real machine a block is planned again if a costly step has fewer tasks than this for each
# thread, or if its tiles recompute more than this share of its work.
FEWEST_TASKS, STRAINING_HALO = 2, 0.15
CHUNKS_AN_OWNER = 8  # With so many chunks of a scatter's target, clusters spread over the owners.
COPY_GRAIN = 4  # A thread takes this many pieces of a large copy at once.
RUN_UNIT = 1024  # A long part of a scatter is a multiple of this, so that tiles can divide it.

# Shards ------------------------------------------------------------------------------------------

# The seconds of one collective. Threads of one process take less, and a slow network takes more.
MESSAGE = 1e-4
# Shards with different code each get a copy of a segment. Walls on a 2-D mesh need nine, and a
# source or a probe needs one more.
MOST_VARIANTS = 12
# If all shards' parts of a sum have more bytes than this, they are added up on the way. Below it a
# collective costs little more than its latency, and gathering takes fewer steps.
LARGEST_GATHER = 1 << 18
LONGEST_ROUND = 128  # Deep halos serve at most this many trips, by when a message costs little.
MOST_VISITS = 100_000  # The search for their depth goes through at most this many ops of shards.
MOST_DIVISIONS = 8  # A sharded function is divided at most this often, around ops that fail.

# Margins of the cost model -----------------------------------------------------------------------

# The model cannot tell closer times apart. A candidate with more code must take less than this
# share of the best time so far.
WORTHWHILE = 0.95
# A block tries no other layouts if this share of its time goes to groups of products. Such a group
# counts with up to so many times the arithmetic of its register tiles.
PRODUCT_BOUND, MOST_BESIDE_TILES = 0.75, 4
# A product goes to XLA only if it would take our code this many times as long. A closer call is
# within the error of both prices, and our code also gains by fusing with its neighbours.
PRODUCT_MARGIN = 1.2
# A scatter gets more parts at up to this many times the best cost, for a larger machine's threads.
SPARE = 1.1
# Beyond this many copies, which few machines could use, it gets more only if they are nearly free.
MANY_COPIES, NEARLY_FREE = 8, 1.03
# About this share of a group's rereads is of rows that no nest has touched since an earlier front.
# Only those can have left a core's cache, however large the rings are.
FROM_EARLIER_FRONTS = 0.55
GROWTH_A_TRIP = 0.03  # Halos and rings add at least this share of work with each trip of a block.
STRAGGLING = 1.5  # Lanes that leave a loop at different trips wait this much longer, for the last.

# The effort of compiling -------------------------------------------------------------------------

# Where effort is spared, a loop whose count is not known is trusted to make only this many trips.
FEWEST_UNKNOWN_TRIPS = 8
# A block gets one draft if it takes less than this share of what its loops' arithmetic must take.
# Whole loops seldom take less than twice that, so no other draft could save 5% of the time.
DWARFED_SHARE = 0.1
# With only LLVM's light passes, code is 5% slower as a rule, and twice as slow at worst. Groups get
# those while they have no more than this share of the time in all.
LIGHT_SHARE = 0.1
PLAIN_SHARE = 0.005  # Likewise for code with no version for the interior, which is 3 times slower.
# Recomputing values or copying sources seldom makes up for a layout that is this many times slower.
MOST_MADE_UP = 2
SMALLEST_PART = 300  # Lines of LLVM that take 20 ms, which repays a module and a thread of its own.

# GPUs --------------------------------------------------------------------------------------------

BLOCK_THREADS = 128  # A block has this many threads, unless its kernel has a reason for more.
MOST_OPERATIONS = 1200  # A thread's registers allow it this many operations.
# A thread's points are unrolled, so that its arrays can be in registers, up to this many operations
# or multiply-adds. More would take too long to compile.
MOST_UNROLLED_OPERATIONS, MOST_UNROLLED_PRODUCTS = 1500, 1024
# Up to these numbers of operations a thread takes four points, or two, to keep memory busy.
LIGHT, MEDIUM = 80, 200
# This many elements keep a thread busy, and its stores saturate memory. With fewer it mostly
# computes addresses. With over four times as many, its registers run out.
THREAD_ELEMENTS = 8
RARE_EDGES = 2048  # Edges that are this many threads apart get code, as few warps then diverge.
MARCHING_ROWS = (1, 2, 4, 6, 8)  # A thread takes so many rows. More leave no registers for planes.
MOST_OVERLAP = 2  # If a plane is computed more often, another pass over memory is cheaper.
GPU_DEPTHS = (2, 3, 4, 6, 8)  # These depths of blocking in time are tried.
NEVER_REUSED = 1024  # A scratch of up to this many bytes is not reused, as that needs a barrier.
FEW_SHUFFLES = 8  # This many shuffles cost less than a trip through shared memory and its barrier.
MOST_STAGED = 32 << 10  # A tile of more bytes passes through shared memory in parts, to leave room.
MOST_CARRIED = 128  # Tiles that are loaded a trip early may take this many bytes of each thread.
MOST_CROWDING = 8  # To save a conversion, a thread may access this many times its share of a tile.
