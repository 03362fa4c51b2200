// The forward pass and the input gradient, in register tiles.
#include "epilogue.cuh"
#include "tiles.cuh"

// Torch keeps a filter's taps together, but a warp wants one tap of neighbouring channels, so each
// block transposes its filters into shared memory. The spare column spreads those writes over banks.
constexpr int kFilterPitch = kLanes == 1 ? kBlockChannels : kBlockChannels + kLaneChannels;
// The compiler reads taps four at a time, so the last four must all be there.
constexpr int kFilterRows = kFilterPitch % 4 ? (kFanIn * kTaps + 3) / 4 * 4 : kFanIn * kTaps;
using Filters = float[kFilterRows][kFilterPitch];

inline void stage_filters(Filters& filters, const Scalar* weight, Index first_channel,
                          Index channels) {
  constexpr int taps = kFanIn * kTaps;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < kBlockChannels * taps; i += kThreads) {
    const Index channel = first_channel + i / taps;
    const int tap = i % taps;
    if (channel < channels)
      filters[tap][i / taps] = load_tap(weight, channel * kFanIn + tap / kTaps, tap % kTaps);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    tiles_apply(const ApplyPointers pointers, const Job job) {
  alignas(16) __shared__ Filters filters;
  const Index channel_block = blockIdx.x % (unsigned)job.channel_blocks;
  const Index part = blockIdx.x / (unsigned)job.channel_blocks;
  stage_filters(filters, pointers.weight, channel_block * kBlockChannels, job.target.channels);

  const Walker walker(job, channel_block, part, job.target.channels);
  for (Index tile = walker.first_tile; tile < (Index)job.tiles; tile += job.walkers) {
    forget_memory();  // Hoisted out of this loop, the whole filter would sit in registers.
    const Point corner = tile_corner(job, tile, walker.channel);

    Channels sums[Rows::tile][Cols::tile];
    UNROLL for (int i = 0; i < kLaneChannels; ++i) {
      const float bias = load_bias(pointers.bias, walker.channel + i);
      UNROLL for (auto& line : sums) UNROLL for (auto& sum : line) sum[i] = bias;
    }

    for_each_patch(job.source, corner, [&](Point window, int fan, int plane, int top, int left) {
      const auto* patch = filters + fan * kTaps + tap_index(plane, top, left);
      sweep({pointers.source, job.source, window}, top, left,
            [&](int row, int col, int tap_row, int tap_col, const Channels& values) {
              const float* tap = patch[tap_index(0, tap_row, tap_col)];
              const auto weights = load<kLaneChannels>(tap + walker.lane * kLaneChannels);
              UNROLL for (int i = 0; i < kLaneChannels; ++i)
                sums[row][col][i] += weights[i] * values[i];
            });
    });

    const Epilogue finish(pointers, job, corner);
    UNROLL for (int row = 0; row < Rows::tile; ++row) {
      UNROLL for (int col = 0; col < Cols::tile; col += kTargetPackCols) {
        float pack[Target::pack];
        UNROLL for (int i = 0; i < Target::pack; ++i) pack[i] = element(sums[row], col, i);
        finish(row * Rows::spacing, col * Cols::spacing, pack);
      }
    }
  }
}
