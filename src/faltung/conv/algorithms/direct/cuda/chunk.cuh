// What one row of a core matrix of wgmma holds: 16 bytes of adjacent channels, as Factors.
#pragma once

#include <scalar.cuh>

struct alignas(16) Chunk { unsigned words[4]; };
constexpr int kChunk = sizeof(Chunk) / sizeof(Factor);

// With Scalar as a parameter, only one of the two branches is compiled.
template <class Scalar = Factor>
Chunk chunk_of(const float* values) {
  Chunk chunk;
  UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (kIsHalf<Scalar>)
      chunk.words[i] = narrow(Scalar(), values[2 * i], values[2 * i + 1]);
    else
      chunk.words[i] = rounded_to_tf32(values[i]);
  }
  return chunk;
}
