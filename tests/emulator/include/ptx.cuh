// Stands in for faltung's ptx.cuh and for CUDA itself, so that a kernel compiles as host C++.
//
// Each thread of a block is a coroutine that runs until it meets a barrier. That is the order in
// which a missing barrier does the most harm. Blocks run one after another.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#define UNROLL
#define ROLLED
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

using std::ceil, std::fabs, std::fma, std::fmax, std::fmin, std::max, std::min, std::rint, std::trunc;

namespace emulator {

struct Barrier { unsigned waiting, generation; };
struct Thread { ucontext_t context; bool done; };

constexpr int kMostWarps = 32;
constexpr int kStackBytes = 64 * 1024;
static ucontext_t scheduler;
static std::vector<Thread> threads;
static Barrier block_barrier, warp_barriers[kMostWarps];
static std::function<void()> run_thread;

}  // namespace emulator

static struct { unsigned x; } threadIdx, blockIdx;

namespace emulator {

inline void wait_at(Barrier& barrier, unsigned expected) {
  const unsigned generation = barrier.generation;
  if (++barrier.waiting == expected) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&threads[threadIdx.x].context, &scheduler);
}

inline void run_block(std::vector<char>& stacks) {
  for (unsigned i = 0; i < threads.size(); ++i) {
    ucontext_t& context = threads[i].context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = &stacks[i * kStackBytes], .ss_size = kStackBytes};
    context.uc_link = &scheduler;
    makecontext(&context, [] { run_thread(), threads[threadIdx.x].done = true; }, 0);
    threads[i].done = false;
  }
  while (std::any_of(threads.begin(), threads.end(), [](auto& thread) { return !thread.done; })) {
    for (threadIdx.x = 0; threadIdx.x < threads.size(); ++threadIdx.x)
      if (!threads[threadIdx.x].done) swapcontext(&scheduler, &threads[threadIdx.x].context);
  }
}

template <int index, class... Parameters>
std::tuple_element_t<index, std::tuple<Parameters...>> parameter(void (*kernel)(Parameters...));

template <class Pointers, class Params, class... Values>
void launch(void (*kernel)(Pointers, Params, Values...), unsigned blocks, unsigned block_size, void** given) {
  run_thread = [=] { kernel(*(Pointers*)given[0], *(Params*)given[1], *(Values*)given[2]...); };
  threads.resize(block_size);
  std::vector<char> stacks(block_size * kStackBytes);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(stacks);
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait_at(emulator::block_barrier, emulator::threads.size()); }
inline void __syncwarp() { emulator::wait_at(emulator::warp_barriers[threadIdx.x / 32], 32); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __double2float_ru(double x) { return float(x) < x ? std::nextafter(float(x), INFINITY) : x; }
inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffs(unsigned word) { return __builtin_ffs(word); }
inline void sincospi(double x, double* sine, double* cosine) { *sine = sinl(M_PIl * x), *cosine = cosl(M_PIl * x); }
template <class Value> void atomicAdd(Value* address, Value value) { *address += value; }
template <class Value> void atomicMax(Value* address, Value value) { *address = max(*address, value); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int by) { return high << by | low >> (32 - by); }
inline float larger(float a, float b) { return a > b || std::isnan(a) ? a : b; }
inline void forget_memory() {}
template <class Value> Value load_read_only(const Value* address) { return *address; }
inline int opaque(int value) { return value; }
template <class Value> Value load_or_zeros(const Value* address, bool wanted) { return wanted ? *address : Value(); }
template <class Value> Value load_now_or_zeros(const Value* address, bool wanted) { return load_or_zeros(address, wanted); }
template <class Value> void store_if(Value* address, Value value, bool wanted) { if (wanted) *address = value; }
inline void store_or_zeros(void* shared, const unsigned (&words)[4], bool wanted) { wanted ? memcpy(shared, words, 16) : memset(shared, 0, 16); }
inline char* advanced(char* address, unsigned count, unsigned bytes) { return address + (size_t)count * bytes; }
inline unsigned unknown(unsigned value) { return value; }
inline void prefetch_to_l2(const void* address, unsigned bytes) { if (((size_t)address | bytes) % 16) std::abort(); }
inline float quick_exp(float x) { return std::exp(x); }
inline float quick_quotient(float a, float b) { return a / b; }
template <class Value> Value* settled(Value* address) { return address; }

template <int bytes>
void copy_async(void* shared, const void* global, bool wanted) {
  struct alignas(bytes) Bytes { char values[bytes]; };
  *static_cast<Bytes*>(shared) = wanted ? *static_cast<const Bytes*>(global) : Bytes();
}

inline void wait_for_async_copies() {}
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline unsigned rounded_to_tf32(float value) {
  return std::isnan(value) ? 0x7fffe000u : (__float_as_uint(value) + 0x1000) & 0xffffe000u;
}

// These copies arrive as late as they may, so that a missing wait shows.
namespace emulator {

struct Copy { void* shared; const void* global; };
struct Copies { std::vector<Copy> open; std::deque<std::vector<Copy>> groups; };
static Copies copies[kMostWarps * 32];

}  // namespace emulator

inline void stream_async(void* shared, const void* global) {
  emulator::copies[threadIdx.x].open.push_back({shared, global});
}

inline void end_group_of_copies() {
  auto& mine = emulator::copies[threadIdx.x];
  mine.groups.push_back(std::exchange(mine.open, {}));
}

template <int pending>
void wait_for_groups_of_copies() {
  for (auto& groups = emulator::copies[threadIdx.x].groups; groups.size() > pending; groups.pop_front())
    for (const auto& copy : groups.front()) copy_async<16>(copy.shared, copy.global, true);
}

template <class Value>
Value* dynamic_shared() {
  alignas(16) static Value values[227 * 1024 / sizeof(Value)];
  return values;
}

// ---- 16-bit floats -------------------------------------------------------------------------------

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

inline float widen(Half, unsigned word, int half) {
  return __builtin_bit_cast(_Float16, (unsigned short)(word >> 16 * half));
}

inline float widen(BFloat16, unsigned word, int half) {
  return __builtin_bit_cast(float, word >> 16 * half << 16);
}

inline unsigned rounded(Half, float value) {
  return __builtin_bit_cast(unsigned short, (_Float16)value);
}

inline unsigned rounded(BFloat16, float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Scalar>
unsigned narrow(Scalar type, float low, float high) {
  return rounded(type, low) | rounded(type, high) << 16;
}

// ---- Warp-wide matrix instructions, as the PTX manual lays them out ------------------------------

namespace emulator {

// Returns every lane's `value`. Two buffers take turns, so one barrier for each exchange is enough.
template <class Value>
const Value* exchange(const Value& value) {
  static Value buffers[kMostWarps][2][32];
  const unsigned warp = threadIdx.x / 32;
  Value* buffer = buffers[warp][warp_barriers[warp].generation % 2];
  buffer[threadIdx.x % 32] = value;
  __syncwarp();
  return buffer;
}

inline void load_matrices(unsigned (&words)[4], const void* address, bool transposed) {
  struct alignas(16) Row { unsigned short values[8]; };
  const Row* rows = exchange(*static_cast<const Row*>(address));
  const int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int col) -> unsigned {
      return transposed ? rows[8 * i + col].values[row] : rows[8 * i + row].values[col];
    };
    words[i] = at(col) | at(col + 1) << 16;
  }
}

}  // namespace emulator

inline bool __any_sync(unsigned, bool vote) {
  const bool* votes = emulator::exchange(vote);
  return std::any_of(votes, votes + 32, std::identity());
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* bits = emulator::exchange(unsigned(vote) << threadIdx.x % 32);
  return std::accumulate(bits, bits + 32, 0u);
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* values = emulator::exchange(value);
  return *std::max_element(values, values + 32);
}

template <class Real>
Real __shfl_xor_sync(unsigned, Real value, int step) {
  return emulator::exchange(value)[threadIdx.x % 32 ^ step];
}

inline bool __syncthreads_or(bool vote) {
  static bool votes[emulator::kMostWarps * 32];
  votes[threadIdx.x] = vote;
  __syncthreads();
  const bool any = std::any_of(votes, votes + emulator::threads.size(), std::identity());
  __syncthreads();
  return any;
}

inline void load_matrices(unsigned (&words)[4], const void* row) {
  emulator::load_matrices(words, row, false);
}

inline void load_transposed_matrices(unsigned (&words)[4], const void* row) {
  emulator::load_matrices(words, row, true);
}

template <class Scalar>
void multiply_add(Scalar type, float (&sums)[4], unsigned a0, unsigned a1, unsigned b0) {
  struct Share { float a[2][2], b[2]; };
  const Share* shares = emulator::exchange(Share{
      {{widen(type, a0, 0), widen(type, a0, 1)}, {widen(type, a1, 0), widen(type, a1, 1)}},
      {widen(type, b0, 0), widen(type, b0, 1)}});
  const int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k)
      sums[i] += shares[4 * row + k / 2].a[i / 2][k % 2] * shares[4 * (col + i % 2) + k / 2].b[k % 2];
  }
}

template <class Scalar>
void multiply_add(Scalar type, float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                  unsigned b0, unsigned b1) {
  multiply_add(type, sums, a0, a1, b0);
  multiply_add(type, sums, a2, a3, b1);
}

struct Tf32 {};

inline void multiply_add(Tf32, float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                         unsigned b0, unsigned b1) {
  struct Share { float a[2][2], b[2]; };
  const auto cut = [](unsigned bits) { return __uint_as_float(bits & 0xffffe000u); };
  const Share* shares =
      emulator::exchange(Share{{{cut(a0), cut(a2)}, {cut(a1), cut(a3)}}, {cut(b0), cut(b1)}});
  const int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k)
      sums[i] += shares[4 * row + k % 4].a[i / 2][k / 4] * shares[4 * (col + i % 2) + k % 4].b[k / 4];
  }
}

struct Bits {};

inline void multiply_add(Bits, int (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                         unsigned b0, unsigned b1) {
  struct Share { unsigned a[2][2], b[2]; };
  const Share* shares = emulator::exchange(Share{{{a0, a2}, {a1, a3}}, {b0, b1}});
  const int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k)
      sums[i] += __popc(shares[4 * row + k % 4].a[i / 2][k / 4] & shares[4 * (col + i % 2) + k % 4].b[k / 4]);
  }
}
