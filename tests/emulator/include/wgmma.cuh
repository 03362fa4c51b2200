// Stands in for faltung's wgmma.cuh. Products happen as late as they may, so that a missing wait shows.
#pragma once

#include <ptx.cuh>

struct SharedMatrix {
  struct alignas(16) Block { unsigned words[2][8][4]; };
  const Block* blocks;

  static SharedMatrix at(const void* shared) { return {static_cast<const Block*>(shared)}; }
  SharedMatrix after_blocks(int count) const { return {blocks + count}; }
};

namespace emulator {

static std::vector<std::function<void()>> products[kMostWarps * 32];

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

inline void wait_for_products() {
  for (const auto& product : std::exchange(emulator::products[threadIdx.x], {})) product();
}
