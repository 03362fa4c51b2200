// Brings a weight into the order in which direct_fprop.cu multiplies by it. A thread makes one
// chunk. Column taps and stacked taps lie with the last first.
//
//     [slice][plane tap][group][row tap][chunk][column tap][stacked tap][output][16 bytes]

#include "chunk.cuh"
#include "weight.cuh"

struct Operands { Weight weight; Chunk* filters; };
struct Params {
  long long chunks, run, outputs, stack, col_taps, group_chunks, row_taps, groups, plane_taps;
};

constexpr int kThreads = 128;

extern "C" __global__ void __launch_bounds__(kThreads)
direct_filters(const __grid_constant__ Operands operands, const __grid_constant__ Params params) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= params.chunks) return;
  unsigned rest = index;
  const auto next = [&](unsigned size) {
    const int digit = rest % size;
    rest /= size;
    return digit;
  };
  const int column = next(params.outputs), stacked = next(params.stack);
  const int col = params.col_taps - 1 - next(params.col_taps);
  const int chunk = next(params.group_chunks), row = next(params.row_taps);
  const int group = next(params.groups);
  const int plane = next(params.plane_taps) + params.stack - 1 - stacked;

  // Of each eight columns of a product, a thread holds two. The outputs are permuted so that all
  // of a thread's columns together are runs of adjacent channels, which it can store at once.
  const int run = params.run, lane = column % 8 / 2, nth = column / 8 * 2 + column % 2;
  const int output = rest * params.outputs + (nth / run * 4 + lane) * run + nth % run;
  const int first = (group * params.group_chunks + chunk) * kChunk;
  const Weight& weight = operands.weight;
  float values[kChunk];
  UNROLL for (int i = 0; i < kChunk; ++i) {
    const Factor* address = weight.at(output, first + i, plane, row, col);
    values[i] = load<1>(address, weight.has(output, first + i))[0];
  }
  operands.filters[index] = chunk_of(values);
}
