// Adds up the partial sums of direct_wgrad.cu in a fixed order, and writes the weight's gradient.

#include "partial_sums.cuh"
#include "weight.cuh"

struct Operands { const Quad* partial_sums; Weight weight; };
struct Params { long long shares, slices, col_taps; };

constexpr int kWarps = 16;  // Each adds some of the shares, for the same 32 quads.

extern "C" __global__ void __launch_bounds__(kWarps * kWarpSize)
direct_reduce(const __grid_constant__ Operands operands, const __grid_constant__ Params params) {
  __shared__ Quad of_warps[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int index = blockIdx.x * kWarpSize + lane;
  Quad total = {};
  _Pragma("unroll 4") for (int share = warp; share < params.shares; share += kWarps) {
    const Quad quad = operands.partial_sums[share * params.slices * kSliceQuads + index];
    UNROLL for (int i = 0; i < 4; ++i) total.values[i] += quad.values[i];
  }
  of_warps[warp][lane] = total;
  __syncthreads();
  if (warp >= 4) return;

  // Now each warp has one value of every quad.
  float sum = 0;
  UNROLL for (int i = 0; i < kWarps; ++i) sum += of_warps[i][lane].values[warp];
  const Weight& weight = operands.weight;
  const int slice = index / kSliceQuads, input_slices = (weight.inputs + kInputs - 1) / kInputs;
  const int number = octet_number(index % kSliceQuads / kProductQuads, index % 128, warp / 2);
  const int column = index % kProductQuads / 128 * 8 + lane % 4 * 2 + warp % 2;
  const Octet octet = octet_at(number);
  const int input = slice % input_slices * kInputs + octet.input + lane / 4;
  const int output =
      slice / input_slices * kOutputs + column / kWidth * kPanelOutputs + column % kPanelOutputs;
  const int stacked = kStack - 1 - column % kWidth / kPanelOutputs;
  const int row = kColStacking ? octet.row : octet.row + stacked;
  const int col = kColStacking ? octet.col * kStack + stacked : octet.col;
  if (number < kOctets && col < params.col_taps && weight.has(output, input))
    store<1>(weight.at(output, input, octet.plane, row, col), &sum);
}
