// Stands in for faltung's wgmma.cuh. Products happen as late as they may, so that a missing wait shows.
#pragma once

#include <ptx.cuh>

constexpr int kWarpgroupSize = 128;

inline int warpgroup_index() { return threadIdx.x / kWarpgroupSize; }

inline void sync_warpgroup() {
  static emulator::Barrier barriers[emulator::kMostWarps / 4];
  emulator::wait_at(barriers[warpgroup_index()], kWarpgroupSize);
}

template <int registers, int at_launch> void keep_registers() {}
template <int threads> bool any_in_block(bool vote) { return __syncthreads_or(vote); }

struct Barrier {
  unsigned expected, arrived;

  void expect(int threads) { *this = {unsigned(threads), 0}; }
  void arrive() { ++arrived; }

  void wait(unsigned phase) const {
    while (arrived / expected % 2 == phase % 2) swapcontext(&emulator::threads[threadIdx.x].context, &emulator::scheduler);
  }
};

struct SharedMatrix {
  struct alignas(16) Block { unsigned words[2][8][4]; };
  const Block* blocks;

  static SharedMatrix at(const void* shared) { return {static_cast<const Block*>(shared)}; }
  SharedMatrix after_blocks(int count) const { return {blocks + count}; }
};

namespace emulator {

using Products = std::vector<std::function<void()>>;
static Products products[kMostWarps * 32];
static std::deque<Products> groups_of_products[kMostWarps * 32];

inline int product(Bits, unsigned a, unsigned b) { return __popc(a & b); }
inline float product(Tf32, unsigned a, unsigned b) {
  return __uint_as_float(a & 0xffffe000u) * __uint_as_float(b & 0xffffe000u);
}

}  // namespace emulator

template <class Factor, class Sum, int blocks>
void start_product(Factor, Sum (&sums)[blocks][4], const unsigned (&left)[4], SharedMatrix right, bool adds) {
  emulator::products[threadIdx.x].push_back([=, &sums, &left] {
    const auto* quad = emulator::exchange(std::array{left[0], left[1], left[2], left[3]}) + threadIdx.x % 32 / 4 * 4;
    for (int i = 0; i < 4 * blocks; ++i) {
      Sum& sum = sums[i / 4][i % 4];
      if (!adds) sum = 0;
      for (int k = 0; k < 8; ++k) {
        const unsigned factor = right.blocks[i / 4].words[k / 4][threadIdx.x % 4 * 2 + i % 2][k % 4];
        sum += emulator::product(Factor(), quad[k % 4][k / 4 * 2 + i % 4 / 2], factor);
      }
    }
  });
}

inline void show_shared_to_products() {}
inline void begin_products() {}
template <class Value> void pin(Value&) {}

inline void end_group_of_products() {
  emulator::groups_of_products[threadIdx.x].push_back(std::exchange(emulator::products[threadIdx.x], {}));
}

template <int pending>
void wait_for_groups_of_products() {
  for (auto& groups = emulator::groups_of_products[threadIdx.x]; groups.size() > pending; groups.pop_front())
    for (const auto& product : groups.front()) product();
}

inline void wait_for_products() {
  end_group_of_products();
  wait_for_groups_of_products<0>();
}

template <int along, int across>
struct CoreMatrices {
  struct alignas(16) Row { unsigned words[4]; };
  const Row* rows;

  static CoreMatrices at(const void* shared) { return {static_cast<const Row*>(shared)}; }
  CoreMatrices after(int count) const { return {rows + count}; }
  const Row& row(int core_along, int core_across, int row) const { return rows[core_along * along + core_across * across + row]; }
};

#ifdef EACH_WIDE_PRODUCT
namespace emulator {

constexpr int kDepth = 32 / sizeof(Factor);
using Line = std::array<float, kDepth>;

inline float factor_in(const unsigned* words, int index) {
  if constexpr (kDepth == 8) return __uint_as_float(words[index] & 0xffffe000u);
  else return widen(Choice<kDepth == 8, Half, Factor>(), words[index / 2], index % 2);
}

template <bool is_transposed, class Matrix>
Line line_of(Matrix matrix, int index) {
  Line line;
  for (int k = 0; k < kDepth; ++k) {
    if (is_transposed) line[k] = factor_in(matrix.row(k / 8, index / 8, k % 8).words, index % 8);
    else line[k] = factor_in(matrix.row(2 * k / kDepth, index / 8, index % 8).words, k % (kDepth / 2));
  }
  return line;
}

template <int cols, bool is_transposed, class Matrix>
void add_products(float* sums, const Line (&rows)[2], Matrix right) {
  for (int i = 0; i < cols / 4; ++i) {
    const Line col = line_of<is_transposed>(right, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    for (int half = 0; half < 2; ++half)
      sums[i / 2 * 4 + half * 2 + i % 2] += std::inner_product(col.begin(), col.end(), rows[half].begin(), 0.f);
  }
}

}  // namespace emulator

template <int cols, int... lefts, int... rights>
void start_product(float* sums, CoreMatrices<lefts...> left, CoreMatrices<rights...> right, bool adds) {
  emulator::products[threadIdx.x].push_back([=] {
    if (!adds) std::fill_n(sums, cols / 2, 0.f);
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    emulator::add_products<cols, false>(sums, {emulator::line_of<false>(left, row), emulator::line_of<false>(left, row + 8)}, right);
  });
}

template <int cols, int... rights>
void start_product(float* sums, const unsigned (&left)[4], CoreMatrices<rights...> right) {
  emulator::products[threadIdx.x].push_back([=, &left] {
    constexpr int kInWord = emulator::kDepth / 8;
    const auto* quad = emulator::exchange(std::array{left[0], left[1], left[2], left[3]}) + threadIdx.x % 32 / 4 * 4;
    emulator::Line rows[2];
    for (int i = 0; i < 2 * emulator::kDepth; ++i) {
      const int half = i % 2, k = i / 2, word = k / kInWord;
      rows[half][k] = emulator::factor_in(&quad[word % 4][word / 4 * 2 + half], k % kInWord);
    }
    emulator::add_products<cols, kInWord == 2>(sums, rows, right);
  });
}
#endif
