// Wgrad from patches in shared memory. The sums run over pixels, and stay in registers throughout.
//
// A block has a slice of the inputs and the outputs, and a share of the tiles. Its producers stage
// patches of the input and of the output's gradient in a ring. Its consumers multiply them: the
// input through registers, where each warp can read another tap, and the gradient in place.
//
//     global memory ──► producer warpgroups ──► ring of kSlots ──► consumer warpgroups ──► partial
//                       prologue, padding       pairs of patches   wgmma                   sums
//
// Stacked taps. With few output channels, a product would have few columns. But along one axis
//
//     dw[tap] = Σ input[p + tap] · gradient[p] = Σ input[q] · gradient[q - tap]
//
// so kStack taps can shift the gradient instead, and share one load of the input. They lie side by
// side in the right factor. For a 3x3 filter with 16 inputs and 16 outputs, and its rows stacked:
//
//                                           right factor: the gradient, kDepth pixels deep
//                                           ┌───────────┬───────────┬───────────┐
//     left factor: the input at row q       │ row q - 2 │ row q - 1 │ row q     │
//                                           └───────────┴───────────┴───────────┘
//     warp  octet  column tap  inputs       ┌───────────┬───────────┬───────────┐
//       0     0        0        0 to 7      │ row tap 2 │ row tap 1 │ row tap 0 │
//             1        0        8 to 15     │           │           │           │
//       1     2        1        0 to 7      │           │           │           │
//             3        1        8 to 15     │  64 x 16  │  64 x 16  │  64 x 16  │
//       2     4        2        0 to 7      │   sums    │   sums    │   sums    │
//             5        2        8 to 15     │           │           │           │
//       3    6, 7     spare: never used     │           │           │           │
//                                           └───────────┴───────────┴───────────┘
//                                            ◄──── kWidth = kStack · 16 ──────►
//
// Octets. An octet is 8 rows of a product: 8 adjacent inputs of one tap, which in 16 bits are one
// chunk of a pixel. Each octet is loaded from an address of its own, so one product mixes taps, and
// few inputs still fill its 64 rows. partial_sums.cuh numbers the octets.
//
// wgmma reads the right factor 8 columns at a time, at a constant pitch. For stacked row taps, the
// gradient's patch is [row][8 channels][column], so that pitch runs on from row to row. For stacked
// column taps, a factor has only 8 outputs, and its core matrices overlap:
//
//     gradient's column     0 1 2 3 4 5 6 7 8 9     kColStacking = 1
//     tap 2                 ───────────────
//     tap 1                   ───────────────
//     tap 0                     ───────────────

#include "partial_sums.cuh"
#include "patch.cuh"
#include "walk.cuh"

struct Operands { Source input, gradient; Quad* partial_sums; };
struct Params { Walk walk; };

constexpr int kWarpgroups = 4;
// A barrier tells only odd phases from even ones. With more producers than slots, one could be two
// laps of the ring ahead of the consumers, and overwrite a slot. Any other warpgroup idles.
constexpr int kProducers = kWarpgroups - kConsumers < kSlots ? kWarpgroups - kConsumers : kSlots;
constexpr int kInputSlices = (Input::channels + kInputs - 1) / kInputs;
constexpr int kSlices = kInputSlices * ((Gradient::channels + kOutputs - 1) / kOutputs);
// The planes that a step reads besides its own. They stay in the ring from the steps before.
constexpr int kEarlier = (Planes::taps - 1) * Planes::dilation;
constexpr int kDepth = 2 * kChunk;  // pixels in a product
constexpr int kSlotChunks = Input::size + Gradient::size;
constexpr int kUnmasked = -1;

struct alignas(128) Ring {
  Barrier filled[kSlots], emptied[kSlots];
  Chunk zeros;  // for masked inputs

  static Chunk* input(unsigned step) {
    return dynamic_shared<Chunk>() + step % kSlots * kSlotChunks;
  }
  static Chunk* gradient(unsigned step) { return input(step) + Input::size; }
};

// wgmma cannot transpose TF32, so its gradient lies as [8 columns][column % 2][channel][4 columns].
inline void put_transposed(Chunk* patch, int chunk, int row, int col, Chunk value) {
  const int place = col / 8 * 16 + col % 2 * 8 + chunk % 2 * 4;
  Chunk* first = patch + offset_in<Gradient>(chunk / 2, row, place);
  UNROLL for (int i = 0; i < 4; ++i) first[i].words[col % 8 / 2] = value.words[i];
}

// The producers take turns. `step` counts on from round to round.
inline void produce(const Operands& operands, const Params& params, Ring& ring, int producer,
                    unsigned& step) {
  const int first_input = blockIdx.x % kSlices % kInputSlices * kInputs;
  const int first_output = blockIdx.x % kSlices / kInputSlices * kOutputs;
  Table<Input::prologue, kChunk> table;
  Patch<Input, kBorder> input(threadIdx.x % kWarpgroupSize);
  Patch<Gradient> gradient(threadIdx.x % kWarpgroupSize);
  for (Share share(params.walk, blockIdx.x / kSlices); !share.is_done();) {
    const Segment segment = share.take(params.walk);
    const int sample = segment.corner.sample;
    if (segment.begins_sample) {
      const int first = first_input + input.chunk * kChunk;
      UNROLL for (int i = 0; i < kChunk; ++i)
        table.load(i, operands.input.prologue, sample, first + i, first + i < Input::channels);
    }
    ROLLED for (int i = -kEarlier; i < segment.length; ++i, ++step) {
      if (step % kProducers != producer) continue;
      const Corner corner = segment.corner.after(i);
      const bool has_marched = i + kEarlier >= kProducers;
      input.locate(operands.input.grid, corner.row, corner.col, has_marched);
      input.fetch(operands.input, sample, first_input, corner.plane + kEarlier);
      gradient.locate(operands.gradient.grid, corner.row, corner.col, has_marched);
      gradient.fetch(operands.gradient, sample, first_output, i < 0 ? -1 : corner.plane);

      if (step >= kSlots) ring.emptied[step % kSlots].wait(step / kSlots - 1);
      input.stage(table, ring.input(step));
      if constexpr (kIsHalf<Factor>) gradient.stage({}, ring.gradient(step));
      else gradient.unload({}, [&](int load, int pixel, Chunk value) {
        const unsigned run = gradient.lane + load * gradient.kLanes;
        const int row = gradient.row_of(run), col = gradient.col_of(run) + pixel;
        put_transposed(ring.gradient(step), gradient.chunk, row, col, value);
      });
      show_shared_to_products();
      ring.filled[step % kSlots].arrive();
    }
  }
}

// Consumers take turns at the panels if column taps are stacked, and otherwise at the products.
template <int products, int panels>
struct Consumer {
  using Right = CoreMatrices<8, kColStacking ? kColStacking : Gradient::chunk_pitch>;
  static constexpr int kInRow = kCols / kDepth;
  static constexpr int kReads = kIsHalf<Factor> ? 1 : 2;  // octets whose address a lane needs

  const int consumer, thread = threadIdx.x % kWarpgroupSize, lane = threadIdx.x % kWarpSize;
  const Chunk* taps[products][kReads];
  float sums[products * panels][kWidth / 2] = {};

  int product_at(int i) const { return kColStacking ? i : consumer + i * kConsumers; }
  int panel_at(int i) const { return kColStacking ? consumer + i * kConsumers : 0; }

  // Which of a product's pixels this lane reads. With TF32 it reads the next one too.
  int own_col() const { return kIsHalf<Factor> ? lane / 16 * 8 + lane % 8 : lane % 4 * 2; }

  void find_taps(unsigned step) {
    UNROLL for (int i = 0; i < products * kReads; ++i) {
      const int half = kIsHalf<Factor> ? lane / 8 % 2 : i % 2;
      const int number = octet_number(product_at(i / kReads), thread, half);
      const Octet octet = octet_at(min(number, kOctets - 1));
      const int chunk = octet.input / kChunk + (kIsHalf<Factor> ? 0 : lane / 16);
      const int col = octet.col * Cols::dilation + Input::lead + own_col();
      taps[i / kReads][i % kReads] =
          Ring::input(step - kEarlier + octet.plane * Planes::dilation) +
          offset_in<Input>(chunk, octet.row * Rows::dilation, col);
    }
  }

  // `shown` gives the chunk to read in the place of one, for a column of the product.
  template <class Shown>
  void load_left(unsigned (&left)[4], int product, int index, Shown shown) const {
    const int offset = offset_in<Input>(0, index / kInRow, index % kInRow * kDepth);
    if constexpr (kIsHalf<Factor>) {
      load_transposed_matrices(left, shown(taps[product][0] + offset, own_col()));
    } else {
      UNROLL for (int i = 0; i < 4; ++i) {
        const Chunk* chunk = shown(taps[product][i % kReads] + offset + i / 2, own_col() + i / 2);
        left[i] = chunk->words[lane / 4 % 4];
      }
    }
  }

  void start(const unsigned (&left)[4], Right right, int product, int index) {
    UNROLL for (int i = 0; i < panels; ++i) {
      const int offset = offset_in<Gradient>(i * kConsumers, index / kInRow, index % kInRow * 16);
      start_product<kWidth>(sums[product * panels + i], left, right.after(offset));
    }
  }

  // One batch of left factors is loaded while the products of the one before run.
  void multiply(Right right) {
    const auto itself = [](const Chunk* chunk, int) { return chunk; };
    unsigned left[kBatches][kBatch * products][4];
    UNROLL for (int first = 0; first < kRows * kInRow; first += kBatch) {
      auto& batch = left[first / kBatch % kBatches];
      if (first >= kBatches * kBatch) wait_for_groups_of_products<kBatches - 1>();
      UNROLL for (int i = 0; i < kBatch * products; ++i)
        load_left(batch[i], i % products, first + i / products, itself);
      pin(batch);
      begin_products();
      UNROLL for (int i = 0; i < kBatch * products; ++i)
        start(batch[i], right, i % products, first + i / products);
      end_group_of_products();
    }
    wait_for_groups_of_products<0>();
  }

  // Reads zeros for the inputs that one of the stacked taps pairs with nothing.
  void multiply_masked(Right right, const Grid& grid, Corner corner, int stacked,
                       const Chunk* zeros) {
    ROLLED for (int index = 0; index < kRows * kInRow; ++index) {
      const int row = along(grid.rows, corner.row + index / kInRow + (kColStacking ? 0 : stacked));
      const int first =
          corner.col + index % kInRow * kDepth + Gradient::lead + stacked * kColStacking;
      const auto shown = [&](const Chunk* chunk, int col) {
        return joined(row, along(grid.cols, first + col)) < 0 ? zeros : chunk;
      };
      unsigned left[products][4];
      UNROLL for (int i = 0; i < products; ++i) load_left(left[i], i, index, shown);
      pin(left);
      begin_products();
      UNROLL for (int i = 0; i < products; ++i) start(left[i], right, i, index);
      end_group_of_products();
      wait_for_groups_of_products<0>();
    }
  }

  // Sums over the share, and stores the sums: all, or those of the stacked tap that is `masked`.
  // Returns whether all are finite.
  bool consume(const Operands& operands, const Params& params, Ring& ring, int masked,
               unsigned& step) {
    for (Share share(params.walk, blockIdx.x / kSlices); !share.is_done();) {
      const Segment segment = share.take(params.walk);
      ROLLED for (int i = -kEarlier; i < segment.length; ++i, ++step) {
        ring.filled[step % kSlots].wait(step / kSlots);
        if (i >= 0) {
          const int offset = offset_in<Gradient>(panel_at(0), 0, Gradient::lead);
          const Right right = Right::at(ring.gradient(step) + offset);
          const Grid& grid = operands.gradient.grid;
          find_taps(step);
          pin(sums);
          if (masked == kUnmasked) multiply(right);
          else multiply_masked(right, grid, segment.corner.after(i), masked, &ring.zeros);
          pin(sums);
        }
        if (int(step) >= kEarlier) ring.emptied[(step - kEarlier) % kSlots].arrive();
      }
    }
    Quad* quads = operands.partial_sums + (long long)blockIdx.x * kSliceQuads + thread;
    bool are_finite = true;
    UNROLL for (int i = 0; i < products * panels * kWidth / 8; ++i) {
      const int own = i / (kWidth / 8), block = i % (kWidth / 8);
      const float* four = &sums[own][4 * block];
      UNROLL for (int j = 0; j < 4; ++j) are_finite &= is_finite(four[j]);
      if (masked != kUnmasked && masked != 8 * block / kPanelOutputs) continue;
      const int in_product = (panel_at(own % panels) * kWidth / 8 + block) * kWarpgroupSize;
      const int place = product_at(own / panels) * kProductQuads + in_product;
      quads[place] = {four[0], four[1], four[2], four[3]};
    }
    return are_finite;
  }
};

// At the edges, an input meets zeros for the taps that do not read it, and 0 times NaN is NaN. So
// if a sum is not finite, each of the stacked taps is done again, with those inputs masked.
template <class Round>
void in_rounds(Round are_finite) {
  unsigned step = 0;
  ROLLED for (int masked = kUnmasked; masked < kStack; ++masked) {
    const bool goes_on = !are_finite(masked, step) || masked != kUnmasked;
    if (!any_in_block<kWarpgroups * kWarpgroupSize>(goes_on)) break;
  }
}

extern "C" __global__ void __launch_bounds__(kWarpgroups * kWarpgroupSize, 1)
direct_wgrad(const __grid_constant__ Operands operands, const __grid_constant__ Params params) {
  __shared__ Ring ring;
  if (threadIdx.x < kSlots) {
    ring.filled[threadIdx.x].expect(kWarpgroupSize);
    ring.emptied[threadIdx.x].expect(kConsumers * kWarpgroupSize);
  }
  if (threadIdx.x == 0) ring.zeros = {};
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup >= kConsumers) {
    keep_registers<kProducerRegisters, 128>();
    in_rounds([&](int, unsigned& step) {
      produce(operands, params, ring, warpgroup - kConsumers, step);
      return true;
    });
  } else {
    keep_registers<kConsumerRegisters, 128>();
    in_rounds([&](int masked, unsigned& step) {
      // Both branches are compiled, so neither may have a consumer without sums.
      constexpr int kMost = (kProducts + kConsumers - 1) / kConsumers;
      constexpr int kFewest = kColStacking ? 1 : kProducts / kConsumers;
      const auto consume = [&](auto consumer) {
        return consumer.consume(operands, params, ring, masked, step);
      };
      if constexpr (kColStacking) {
        return consume(Consumer<kProducts, (kPanels + kConsumers - 1) / kConsumers>{warpgroup});
      } else {
        return warpgroup < kProducts % kConsumers ? consume(Consumer<kMost, 1>{warpgroup})
                                                  : consume(Consumer<kFewest, 1>{warpgroup});
      }
    });
  }
}
