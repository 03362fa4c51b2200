// Fprop and dgrad from patches in shared memory, which all taps of the filter share.
//
// A block keeps the filters of a slice of kOutputs channels in shared memory. Its warpgroups work
// apart, each on its own share of the tiles, so one multiplies while the others load and store.
//
// A narrow layer would leave wgmma waiting for shared memory. So the kStack taps across planes lie
// side by side in a product's columns, and a plane of the source adds to that many of the target:
//
//                       tap 2        tap 1        tap 0
//     plane z  ──►  [ sums z - 2 | sums z - 1 |   sums z   ]
//
// The sums on the left are then done, and the others move left. A plane is multiplied in parts:
// groups of its channels, for each tap across planes that is not stacked.

#include "epilogue.cuh"
#include "patch.cuh"

struct Operands { const Chunk* filters; Source source; Target target; };
struct Params { Walk walk; };

constexpr int kInputs = Layout::chunks * kChunk;  // in a group
constexpr int kGroups = (Layout::channels + kInputs - 1) / kInputs;
constexpr int kParts = Planes::taps / kStack * kGroups;
constexpr int kSlices = (kTargetChannels + kOutputs - 1) / kOutputs;
constexpr int kWidth = kStack * kOutputs;  // of a product
// The filters are [part][row tap][chunk][column tap, the last first][kWidth][16 bytes].
constexpr int kPartChunks = Rows::taps * Cols::taps * Layout::chunks * kWidth;

struct alignas(128) Tables {
  Table<Layout::prologue, kGroups * kInputs> prologue;
  EpilogueTables epilogue;
};

struct Worker {
  using Left = CoreMatrices<Layout::chunk_pitch, kRows == 1 ? 8 : Rows::stride * Layout::row_pitch>;
  using Right = CoreMatrices<Cols::taps * kWidth, 8>;

  const Operands& operands;
  const Params& params;
  Tables& tables;
  const Chunk* filters;
  Chunk* patches;  // two, which take turns
  Epilogue epilogue;
  // The first warp has the most loads. Its place, and so its scheduler, differs between warpgroups.
  Patch<Layout, kBorder> patch{
      (threadIdx.x + threadIdx.x / kWarpgroupSize * kWarpSize) % kWarpgroupSize};
  int turn = 0;
  float sums[kProducts][kWidth / 2] = {};

  void load_tables(int sample) {
    sync_warpgroup();
    for (int i = threadIdx.x % kWarpgroupSize; i < kGroups * kInputs; i += kWarpgroupSize)
      tables.prologue.load(i, operands.source.prologue, sample, i, i < Layout::channels);
    tables.epilogue.load(operands.target, sample, epilogue.slice);
    sync_warpgroup();
  }

  // `index` counts the parts of all steps since the corner.
  void fetch(Corner corner, unsigned index, bool has_marched = true) {
    corner = corner.after(index / kParts);
    const int row = corner.row * Rows::stride, col = corner.col * Cols::stride;
    patch.locate(operands.source.grid, row, col, has_marched);
    const int plane = corner.plane * Planes::stride + index % kParts / kGroups * Planes::dilation;
    patch.fetch(operands.source, corner.sample, index % kGroups * kInputs, plane);
    if (kPrefetches && index % kParts == 0 && epilogue.slice == 0 && patch.lane + patch.chunk == 0)
      prefetch(corner.after(1));
  }

  // Registers hold too few loads to hide the latency of memory, so one thread sends a row to L2.
  void prefetch(Corner corner) const {
    const auto& [planes, rows, cols] = operands.source.grid;
    const Map& map = operands.source.own;
    const int row = joined(along(planes, corner.plane * Planes::stride),
                           along(rows, corner.row * Rows::stride));
    const int col = corner.col * Cols::stride + int(cols.first);
    const int first = max(col, 0), end = min(col + Layout::cols, int(cols.size));
    const char* address =
        map.data + corner.sample * map.sample_stride + (row + first) * map.pixel_stride;
    if (row >= 0 && first < end) prefetch_to_l2(address, (end - first) * map.pixel_stride);
  }

  Table<Layout::prologue, kChunk> coefficients(unsigned index) const {
    const int chunk = min(int(patch.chunk), Layout::chunks - 1);
    return tables.prologue.part<kChunk>(index % kGroups * kInputs + chunk * kChunk);
  }

  void stage(const Table<Layout::prologue, kChunk>& table) {
    patch.stage(table, patches + turn * Layout::size);
    show_shared_to_products();
  }

  // Column tap `tap` for product `first`, and the taps before it for the `count - 1` after it.
  template <int count>
  void start_tap(Left left, Right right, int first, int tap, bool adds) {
    const int col = Layout::lead + col_of(first, 0) * Cols::stride + tap * Cols::dilation;
    UNROLL for (int row = 0; row < Rows::taps; ++row) {
      UNROLL for (int chunk = 0; chunk < Layout::chunks; chunk += 2) {
        const int filter = (row * Layout::chunks + chunk + 1) * Cols::taps - 1 - tap;
        const int window = offset_in<Layout>(chunk, row * Rows::dilation, col);
        start_product<count * kWidth>(&sums[0][0] + first * kWidth / 2, left.after(window),
                                      right.after(filter * kWidth), adds || row || chunk);
      }
    }
  }

  // Products that lie a dilation apart read the same windows with neighbouring taps, so one wide
  // instruction serves them all. The windows at either end serve only some, and come first.
  void start_products(int part) {
    const Left left = Left::at(patches).after(turn * Layout::size);
    const Right right = Right::at(filters).after(part * kPartChunks);
    constexpr int kCount = kSharesWindows ? kProducts : 1;
    bool adds = kStack > 1 || part > 0;
    if constexpr (kSharesWindows) {
      if (kParts > 1 || kStack == 1) copy_sums(0);
      pin(sums);
      begin_products();
      UNROLL for (int i = 0; i < kProducts * (kProducts - 1); ++i) {
        const int product = i % kProducts, nth = i / kProducts, early = kProducts - 1 - product;
        const int tap = nth < early ? nth : Cols::taps - 1 - (nth - early);
        start_tap<1>(left, right, product, tap, adds || nth > 0);
      }
      wait_for_products();
      pin(sums);
      copy_sums(0);
      adds = true;
    }
    pin(sums);
    begin_products();
    UNROLL for (int tap = kCount - 1; tap < Cols::taps; ++tap) {
      UNROLL for (int first = 0; first < kProducts; first += kCount)
        start_tap<kCount>(left, right, first, tap, adds || tap > 0);
    }
    end_group_of_products();
  }

  // Moves each product's sums to the left, and clears the rest. ptxas must not see through this: it
  // would keep sums twice, or run the products one at a time (its warning C7511).
  void copy_sums(int by) {
    const float one = params.walk.total > 0;
    const unsigned zero = params.walk.total >> 63;
    UNROLL for (int i = 0; i < kProducts * kWidth / 2; ++i) {
      float* sum = &sums[i / (kWidth / 2)][i % (kWidth / 2)];
      *sum = i % (kWidth / 2) + by < kWidth / 2 ? sum[by] * one
                                                : __uint_as_float(__float_as_uint(*sum) & zero);
    }
  }

  // Adds one plane of the source, while the next part is staged and the one after is fetched.
  void add_plane(Corner corner, int step, int end) {
    ROLLED for (int part = 0; part < kParts; ++part) {
      const int next = step * kParts + part + 1;
      // Once products run, shared memory is slow to answer.
      const auto table = coefficients(next);
      sync_warpgroup();
      start_products(part);
      turn ^= 1;
      if (next < end * kParts) stage(table);
      if (next + 1 < end * kParts) fetch(corner, next + 1);
      wait_for_groups_of_products<0>();
      pin(sums);
    }
  }

  template <bool has_source>
  void take_step(Corner corner, int step, int end) {
    const Corner finished = corner.after(step - (kStack - 1));
    if (kMarch != 0) epilogue.locate(operands.target.grid, finished);
    epilogue.fetch(operands.target, finished, step >= kStack - 1);
    if (has_source) add_plane(corner, step, end);
    if (step >= kStack - 1) epilogue.finish(operands.target, tables.epilogue, sums);
    if (kStack > 1) copy_sums(kSumsOfPlane);
  }

  // A step adds one plane of the source, and finishes the plane kStack - 1 before it. Planes of
  // zeros at either end are not multiplied.
  void walk(const Segment& segment) {
    constexpr bool kSkipsPadding = kStack > 1 && kBorder == Border::constant;
    const Corner corner = segment.corner;
    const Axis& planes = operands.source.grid.planes;
    const int steps = segment.length + kStack - 1, plane = corner.plane + int(planes.first);
    const int first = kSkipsPadding ? min(max(-plane, 0), kStack - 1) : 0;
    const int end = kSkipsPadding ? min(max(int(planes.size) - plane, first + 1), steps) : steps;

    fetch(corner, first * kParts, false);
    if (kMarch == 0) epilogue.locate(operands.target.grid, corner);
    stage(coefficients(first * kParts));
    if (first * kParts + 1 < end * kParts) fetch(corner, first * kParts + 1);
    if (kStack > 1) copy_sums(kWidth / 2);
    ROLLED for (int step = first; step < end; ++step) take_step<true>(corner, step, end);
    ROLLED for (int step = end; kSkipsPadding && step < steps; ++step)
      take_step<false>(corner, step, end);
  }
};

extern "C" __global__ void __launch_bounds__(kWarpgroups * kWarpgroupSize, 1)
direct_fprop(const __grid_constant__ Operands operands, const __grid_constant__ Params params) {
  __shared__ Tables tables[kWarpgroups];
  Chunk* filters = dynamic_shared<Chunk>();
  // Blocks with the same tiles are neighbours, so all but one find the source in L2.
  const int slice = blockIdx.x % kSlices, warpgroup = warpgroup_index();
  const int number = blockIdx.x / kSlices * kWarpgroups + warpgroup;

  for (int i = threadIdx.x; i < kParts * kPartChunks; i += kWarpgroups * kWarpgroupSize)
    stream_async(filters + i, operands.filters + slice * kParts * kPartChunks + i);
  end_group_of_copies();
  wait_for_groups_of_copies<0>();
  show_shared_to_products();
  __syncthreads();
  if (number >= params.walk.shares) return;

  Chunk* patches = filters + kParts * kPartChunks + warpgroup * 2 * Layout::size;
  Worker worker = {operands, params, tables[warpgroup], filters, patches, Epilogue(slice)};
  for (Share share(params.walk, number); !share.is_done();) {
    const Segment segment = share.take(params.walk);
    if (kHasTables && segment.begins_sample) worker.load_tables(segment.corner.sample);
    worker.walk(segment);
    if (kGathersChannels && segment.ends_sample)
      worker.epilogue.write_channels(operands.target, number);
  }
}
