// Small programs with known results, by which test_emulator.py checks the emulator itself.
// Halves and asynchronous copies are in assembly: their headers need more than the `cuda` extra.

#include <cassert>
#include <cstdio>

#define KERNEL extern "C" __global__ void
// Each thread fills a row with these values.
#define ROW(Type, ...)                                      \
  Type values[] = {__VA_ARGS__};                            \
  const int count = sizeof(values) / sizeof(Type);          \
  for (int k = 0; k < count; k++) out[here() * count + k] = values[k]

typedef long long i64;
typedef unsigned long long u64;
const unsigned ALL = ~0u;

__device__ int here() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Arithmetic --------------------------------------------------------------------------------------

template <class T, class Wide>
__device__ void integers(const T *x, const T *y, T *out) {
  const int bits = 8 * sizeof(T);
  T a = x[here()], b = y[here()], divisor = b == 0 || b == T(-1) ? 1 : b;
  ROW(T, T(u64(a) + b), T(u64(a) - b), T(u64(a) * b), T(Wide(a) * b >> bits), T(a / divisor),
      T(a % divisor), T(a / 7), a < b ? a : b, T(a >> (b & bits - 1)), T(u64(a) << (b & bits - 1)),
      T(a >> 3 & 31), T(~a ^ b), T((Wide(a) - b) >> bits), T((Wide(a) + b) >> bits));
}

KERNEL int16(short *x, short *y, short *out) { integers<short, int>(x, y, out); }
KERNEL int32(int *x, int *y, int *out) { integers<int, i64>(x, y, out); }
KERNEL uint32(unsigned *x, unsigned *y, unsigned *out) { integers<unsigned, u64>(x, y, out); }
KERNEL int64(i64 *x, i64 *y, i64 *out) { integers<i64, __int128>(x, y, out); }
KERNEL uint64(u64 *x, u64 *y, u64 *out) { integers<u64, unsigned __int128>(x, y, out); }

KERNEL bits(unsigned *x, unsigned *y, unsigned *out) {
  unsigned a = x[here()], b = y[here()], field, inserted, extended, signs;
  asm("bfe.s32 %0, %1, %2, 6;" : "=r"(field) : "r"(a), "r"(b % 40));
  asm("bfi.b32 %0, %1, %2, 28, 6;" : "=r"(inserted) : "r"(a), "r"(b));
  asm("szext.clamp.s32 %0, %1, 9;" : "=r"(extended) : "r"(a));
  asm("prmt.b32 %0, %1, %2, 0x4F80;" : "=r"(signs) : "r"(a), "r"(b));
  ROW(unsigned, unsigned(__clz(a)), unsigned(__popc(a)), __brev(a), unsigned(__ffs(a)),
      __byte_perm(a, b, 0x1472), __funnelshift_l(a, b, b), __funnelshift_rc(a, b, b % 40), field,
      inserted, extended, signs);
}

KERNEL float32(float *x, float *y, float *out) {
  float a = x[here()], b = y[here()];
  ROW(float, __fadd_rn(a, b), __fadd_rd(a, b), __fmul_ru(a, b), __fdiv_rz(a, b),
      __fmaf_rn(a, b, -__fmul_rn(a, b)), __fmaf_rd(a, a, b));
}

KERNEL float64(double *x, double *y, double *out) {
  double a = x[here()], b = y[here()];
  ROW(double, __dadd_rn(a, b), __dadd_rd(a, b), __dmul_ru(a, b), __ddiv_rz(a, b),
      __fma_rn(a, b, -__dmul_rn(a, b)), __fma_rd(a, a, b));
}

KERNEL special(float *x, double *out) {
  float a = x[here()], low, high, brain;
  asm("{ .reg .b32 p, q; .reg .b16 l, h; cvt.rn.f16x2.f32 p, 0f3F800000, %2;"
      "mov.b32 q, 0x40003C00; add.f16x2 p, p, q; mov.b32 {l, h}, p;"
      "cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "f"(a));
  asm("{ .reg .b16 h; cvt.rn.bf16.f32 h, %1; mov.b32 %0, {0, h}; }" : "=f"(brain) : "f"(a));
  ROW(double, double(__float2int_rn(a)), double(__float2uint_rd(a)), double(__float2ll_rz(a)),
      fminf(a, 0), copysignf(2, a), __saturatef(a), double(!(a >= 1)), low, high, brain);
}

template <class T>
__device__ void elementary(T *x, T *out) {
  T a = x[here()], size = fabs(a), small = fmod(a, T(30));
  ROW(T, sin(a), cos(a), tan(a), exp(small), expm1(small), log(size), log1p(size), tanh(a),
      pow(size, T(1.3)), cbrt(a), rsqrt(size), atan2(a, T(3)), small);
}

KERNEL elementary32(float *x, float *out) { elementary(x, out); }
KERNEL elementary64(double *x, double *out) { elementary(x, out); }

// Control flow ------------------------------------------------------------------------------------

struct Walk { int steps; i64 peak; };

__device__ __noinline__ Walk collatz(i64 n) {
  Walk walk = {0, n};
  for (; n > 1; walk.steps++) walk.peak = max(walk.peak, n = n % 2 ? 3 * n + 1 : n / 2);
  return walk;
}

__constant__ short primes[] = {2, 3, 5, 7, 11, 13, 17, -19};

KERNEL paths(int *out, int limit) {
  if (here() >= limit) return;
  Walk walk = collatz(here() + 1);
  int digits[10] = {}, chosen;
  for (i64 rest = walk.peak; rest; rest /= 10) digits[rest % 10]++;
  asm("{ cases: .branchtargets a, b, c; brx.idx %1, cases;"
      "a: mov.b32 %0, 10; bra end; b: mov.b32 %0, 20; bra end; c: mov.b32 %0, 40; end: }"
      : "=r"(chosen) : "r"(here() % 3));
  ROW(int, walk.steps, digits[here() % 10], primes[here() % 8], chosen);
}

KERNEL places(int *out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = __shfl_sync(ALL, thread, 31) + block;
}

// Warps and blocks --------------------------------------------------------------------------------

KERNEL lanes(unsigned *x, unsigned *out) {
  unsigned a = x[here()], halves;
  if (here() % 32 < 16) halves = __shfl_xor_sync(0xFFFF, a, 5);
  else halves = __ballot_sync(0xFFFF0000, a & 1);
  ROW(unsigned, __shfl_up_sync(ALL, a, 3, 8), __shfl_down_sync(ALL, a, 3, 16),
      __shfl_sync(ALL, a, a, 4), __shfl_xor_sync(ALL, a, 17), halves,
      unsigned(__all_sync(ALL, a > 3)), unsigned(__any_sync(ALL, a < 3)));
}

KERNEL scan(int *x, int *out) {
  extern __shared__ int sums[];
  sums[threadIdx.x] = x[here()];
  for (int distance = 1; distance < blockDim.x; distance *= 2) {
    __syncthreads();
    int term = threadIdx.x >= distance ? sums[threadIdx.x - distance] : 0;
    __syncthreads();
    sums[threadIdx.x] += term;
  }
  out[here()] = sums[threadIdx.x];
}

KERNEL histogram(int *x, int *counts, float *sums, int *greatest, double *products) {
  __shared__ int own[8];
  if (threadIdx.x < 8) own[threadIdx.x] = 0;
  __syncthreads();
  int a = x[here()];
  atomicAdd(own + (a & 7), 1);
  atomicAdd(sums + (a & 7), a);
  atomicMax(greatest + (a & 7), a);
  u64 *place = (u64 *)products + (a & 7), guess, seen = 0;
  do seen = atomicCAS(place, guess = seen, __double_as_longlong(2 * __longlong_as_double(guess)));
  while (seen != guess);
  __syncthreads();
  if (threadIdx.x < 8) atomicAdd(counts + threadIdx.x, own[threadIdx.x]);
}

KERNEL tickets(unsigned *counter, int *out) { out[atomicInc(counter, ALL)] = here(); }

KERNEL wait_for_the_next(volatile int *flags) {
  if (blockIdx.x + 1 < gridDim.x) while (!flags[blockIdx.x + 1]);
  flags[blockIdx.x] = 1 + flags[blockIdx.x + 1];
}

// Matrices ----------------------------------------------------------------------------------------

#define COPY(to, from, sizes)                                 \
  asm volatile("cp.async.ca.shared.global [%0], [%1], " sizes ";" \
               :: "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from) : "memory")
#define COPIES(what) asm volatile("cp.async." what ";" ::: "memory")
#define MMA(name)                                                                              \
  asm("mma.sync.aligned." name " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"        \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Each warp has its own A, of 16 rows of 32 bytes. B has 16 bytes a row, but for tf32 is transposed.
KERNEL product(int4 *left, int4 *right, float2 *out, int type) {
  __shared__ int4 rows[64], others[16];
  int t = threadIdx.x, lane = t % 32;
  COPY(rows + t, left + t, "16");
  if (t < 16) COPY(others + t, right + t, "16");
  COPIES("wait_all");
  __syncthreads();
  unsigned a[4], b[2];
  float c[] = {1, 1, 1, 1};
  unsigned from = __cvta_generic_to_shared(rows + t - lane + lane % 16 * 2 + lane / 16);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(from));
  if (type == 2) {
    from = __cvta_generic_to_shared(others + lane % 8 * 2 + lane / 8);
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(b[0]), "=r"(b[1]) : "r"(from));
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  } else {
    from = __cvta_generic_to_shared(others + lane);
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(b[0]), "=r"(b[1]) : "r"(from));
    if (type) MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    else MMA("m16n8k16.row.col.f32.f16.f16.f32");
  }
  out[2 * t - lane] = make_float2(c[0], c[1]);
  out[2 * t - lane + 32] = make_float2(c[2], c[3]);
}

KERNEL copies(int2 *x, int2 *out, int pending) {
  __shared__ int2 first[32], second[32];
  COPY(first + here(), x + here(), "8");
  COPIES("commit_group");
  COPY(second + here(), x + here(), "8, 4");
  COPIES("commit_group");
  if (pending) COPIES("wait_group 1");
  else COPIES("wait_group 0");
  out[here()] = first[here()];
  out[32 + here()] = second[here()];
  COPIES("wait_group 0");
}

// Output and faults -------------------------------------------------------------------------------

KERNEL speak(int limit) {
  assert(here() < limit);
  if (threadIdx.x == 1) printf("%s %d %5.2f %llx%%\n", "block", -int(blockIdx.x), 0.5f, 1ll << 40);
}

KERNEL unwritten(float *out, int k) {
  __shared__ float words[64];
  words[threadIdx.x] = 1;
  out[here()] = words[threadIdx.x + k];
}

KERNEL exchange(int *x, int waiting) {
  __shared__ int words[64];
  words[threadIdx.x] = x[here()];
  if (threadIdx.x < waiting) __syncthreads();
  x[here()] = words[63 - threadIdx.x];
}

KERNEL copy(char *from, int *to, int offset) { to[here()] = ((int *)(from + offset))[here()]; }
KERNEL shift(int *x, int offset) { x[here()] = x[here() + offset] + 1; }
KERNEL peek(int *x, int used) {
  int other = ((volatile int *)x)[here() ^ 65];
  x[here()] += 1 + (here() < used ? other : 0);
}

KERNEL collide(int *x, int atomics) {
  if (threadIdx.x < atomics) atomicAdd(x, 1);
  else *x = 1;
}

KERNEL cached(int *x, int offset) { x[here()] = __ldg(x + here() + offset) + 1; }
