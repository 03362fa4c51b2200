// A tile's windows times a panel's filters, on tensor cores.
//
// Hopper has no XOR of bits there, so signs are multiplied by AND. With n signs inside the image,
//
//     sum = 4 pop(window & filter) - 2 pop(window) + (n - 2 pop(filter))
//
// and tables.cuh has the last term. Signs are exact in TF32, and so are 16-bit floats. A float32 is
// cut into two pieces that are.
#pragma once

#include <wgmma.cuh>

#include "windows.cuh"

using Factor = Choice<kHasBits, Bits, Tf32>;
using Sum = Choice<kHasBits, int, float>;

constexpr int kStepBlocks = Tile::outputs / 8;
constexpr int kPartBlocks = 8;  // that one of Hopper's instructions takes
constexpr int kParts = kStepBlocks / kPartBlocks;

// One step of 8 filters, as wgmma.cuh lays it out.
struct alignas(16) Block { unsigned words[2][8][4]; };
struct SlabOfFilters { Block blocks[Tile::steps][kStepBlocks]; };

// Leaves each float's first piece, and returns the second.
inline Slab cut_off_rest(Slab& slab) {
  constexpr float kLowest = -3.4e38f;  // in place of the NaN that an infinity would leave
  Slab rest;
  UNROLL for (int step = 0; step < Tile::steps; ++step) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const float whole = __uint_as_float(slab.words[step][i]);
      slab.words[step][i] &= 0xffffe000u;
      rest.words[step][i] = as_word(fmaxf(whole - __uint_as_float(slab.words[step][i]), kLowest));
    }
  }
  return rest;
}

class Products {
 public:
  void add(Slab slab, const SlabOfFilters& filters, const Block& ones, bool is_first) {
    if constexpr (kHasBits && !Tile::by_ones) {
      UNROLL for (int i = 0; i < 4 * Tile::steps; ++i)
        set_bits[i % 2 * 2] = (is_first && i < 2 ? 0 : set_bits[i % 2 * 2]) + __popc(slab.words[i / 4][i % 4]);
    }
    if constexpr (kIsSame<Source, float>) {
      Slab pieces[2] = {cut_off_rest(slab), slab};
      multiply(pieces, filters, ones, is_first);
    } else {
      Slab pieces[1] = {slab};
      multiply(pieces, filters, ones, is_first);
    }
  }

  // Of the thread's output `index`, for its first or second pixel.
  Sum sum(int half, int index) const {
    const int block = index / 2;
    return sums[block / kPartBlocks][block % kPartBlocks][2 * half + index % 2];
  }

  int window_bits(int half) const {
    int count = set_bits[2 * half];
    if constexpr (!Tile::by_ones) {
      count += __shfl_xor_sync(~0u, count, 1);
      count += __shfl_xor_sync(~0u, count, 2);
    }
    return count;
  }

 private:
  Sum sums[kParts][kPartBlocks][4];
  int set_bits[4];

  template <int count>
  void multiply(Slab (&pieces)[count], const SlabOfFilters& filters, const Block& ones, bool is_first) {
    if constexpr (kHasWgmma) {
      by_group(pieces, filters, ones, is_first);
    } else {
      if (is_first) memset(sums, 0, sizeof(sums));
      if (is_first && Tile::by_ones) memset(set_bits, 0, sizeof(set_bits));
      UNROLL for (const Slab& piece : pieces) by_warp(piece, filters);
    }
  }

  template <int count>
  void by_group(Slab (&pieces)[count], const SlabOfFilters& filters, const Block& ones, bool is_first) {
    const SharedMatrix first = SharedMatrix::at(&filters);
    UNROLL for (Slab& piece : pieces)
      UNROLL for (int i = 0; i < 4 * Tile::steps; ++i) pin(piece.words[i / 4][i % 4]);
    if constexpr (kHasBits && !Tile::by_ones) pin(set_bits[0]), pin(set_bits[2]);
    begin_products();
    UNROLL for (int turn = 0; turn < count * Tile::steps; ++turn) {
      const int step = turn % Tile::steps;
      const auto& words = pieces[turn / Tile::steps].words[step];
      const bool adds = !is_first || turn > 0;
      if constexpr (kParts == 2 && Tile::wide) start_wide(Factor(), (Sum(&)[2][8][4])sums, words, first.after_blocks(step * kStepBlocks), adds);
      else
      UNROLL for (int part = 0; part < kParts; ++part) {
        const SharedMatrix right = first.after_blocks(step * kStepBlocks + part * kPartBlocks);
        start_product(Factor(), sums[part], words, right, adds);
      }
      if constexpr (kHasBits && Tile::by_ones) start_product(Bits(), set_bits, words, SharedMatrix::at(&ones), adds);
    }
    wait_for_products();
    UNROLL for (int i = 0; i < 4 * kStepBlocks; ++i) pin(sums[i / 32][i / 4 % kPartBlocks][i % 4]);
    if constexpr (kHasBits && Tile::by_ones) UNROLL for (int& bits : set_bits) pin(bits);
  }

  void by_warp(const Slab& slab, const SlabOfFilters& filters) {
    const int lane = threadIdx.x % kWarpSize;
    UNROLL for (int step = 0; step < Tile::steps; ++step) {
      const auto& left = slab.words[step];
      if constexpr (kHasBits && Tile::by_ones) multiply_add(Bits(), set_bits, left[0], left[1], left[2], left[3], ~0u, ~0u);
      UNROLL for (int pair = 0; pair < kStepBlocks; pair += 2) {
        unsigned right[4];
        load_matrices(right, filters.blocks[step][pair + lane / 16].words[lane / 8 % 2][lane % 8]);
        UNROLL for (int i = 0; i < 2; ++i) {
          auto& target = sums[pair / kPartBlocks][pair % kPartBlocks + i];
          multiply_add(Factor(), target, left[0], left[1], left[2], left[3], right[2 * i], right[2 * i + 1]);
        }
      }
    }
  }
};
