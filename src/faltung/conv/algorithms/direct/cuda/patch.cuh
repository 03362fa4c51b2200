// A patch of one plane with its halo, on its way from a feature map to shared memory:
//
//     [chunk of channels][column % phases][row][column / phases][16 bytes]
//
// Eight columns of a phase are then a core matrix of wgmma wherever they start, so a tap is only
// another address. There are phases where a product's rows lie several columns apart.
//
// A warpgroup loads the patch into registers, and later stages it, applying the prologue. Each
// thread keeps to one chunk, so that it needs the coefficients of only a few channels.
#pragma once

#include <wgmma.cuh>

#include "chunk.cuh"
#include "stages.cuh"

struct Source { Map own, beside; StageMaps prologue; Grid grid; };

// In chunks.
template <class Layout>
constexpr int offset_in(int chunk, int row, int col) {
  return chunk * Layout::chunk_pitch + row * Layout::row_pitch +
         unsigned(col) % Layout::phases * Layout::phase_pitch + unsigned(col) / Layout::phases;
}

template <class Layout, Border border = Border::constant>
struct Patch {
  using Access = typename Layout::access;
  using Stage = typename Layout::prologue;
  static constexpr int kRun = Access::is_last ? 1 : Access::pack;  // pixels in one load
  static constexpr int kRunsInRow = Layout::cols / kRun, kRuns = Layout::rows * kRunsInRow;
  static constexpr int kLanes = kWarpgroupSize / Layout::chunks;  // threads that share a chunk
  static constexpr int kLoads = (kRuns + kLanes - 1) / kLanes;
  // The channels that fill up the last chunk meet weights of zero, so they must stay finite. Terms
  // for each pixel could make them overflow, so with such terms only the first kKept are kept.
  static constexpr int kRagged = Layout::channels % kChunk;
  static constexpr int kKept = kSpansChannels<Stage> && kRagged ? kRagged : kChunk;

  unsigned chunk, lane;
  int pixels[kLoads];  // within a plane
  int located;         // where the patch began along kMarch when `pixels` were found, or kOutside
  int shift;           // in pixels, since then
  int plane;           // where the plane begins, plus that shift
  int room;            // as in a Place
  Fragment<Access, kRun, kChunk> values[kLoads];
  Terms<Stage, kRun, kChunk> terms[kLoads];

  // Neighbouring threads read neighbouring addresses.
  explicit Patch(unsigned thread)
      : chunk(Access::is_last ? thread % Layout::chunks : thread / kLanes),
        lane(Access::is_last ? thread / Layout::chunks : thread % kLanes) {}

  bool has(int load) const {
    const bool is_busy =
        kWarpgroupSize % Layout::chunks == 0 || (lane < kLanes && chunk < Layout::chunks);
    return is_busy && ((load + 1) * kLanes <= kRuns || lane + load * kLanes < kRuns);
  }
  static int row_of(unsigned run) { return Layout::rows > 1 ? run / kRunsInRow : 0; }
  static int col_of(unsigned run) { return (run - row_of(run) * kRunsInRow) * kRun; }

  // While a patch moves along an axis without touching its ends, all of its pixels move alike.
  void locate(const Grid& grid, int row, int col, bool has_marched) {
    const Axis& axis = kMarch == 1 ? grid.rows : grid.cols;
    const int coordinate = kMarch == 1 ? row : col;
    const int length = kMarch == 1 ? Layout::rows : Layout::cols;
    const int first = along(axis, coordinate + length - 1) < 0 ? kOutside : along(axis, coordinate);
    const bool moves_alike = has_marched && (kMarch == 0 || (first >= 0 && located >= 0));
    shift = kMarch != 0 && moves_alike ? first - located : 0;
    if (moves_alike) return;
    located = first;
    UNROLL for (int i = 0; i < kLoads; ++i) {
      const unsigned run = unknown(lane) + i * kLanes;
      const int pixel = joined(along<border>(grid.rows, row + row_of(run)),
                               along<border>(grid.cols, col + col_of(run)));
      pixels[i] = has(i) ? pixel : kOutside;
    }
  }

  void fetch(const Source& source, int sample, int first_channel, int plane_coordinate) {
    plane = joined(along<border>(source.grid.planes, plane_coordinate), shift);
    const int channel = first_channel + chunk * kChunk;
    room = room_after<Layout::channels, Layout::chunks * kChunk>(channel);
    const bool is_beside =
        Layout::own_channels < Layout::channels && channel >= Layout::own_channels;
    const Map map = is_beside ? source.beside : source.own;
    const int map_channel = channel - is_beside * Layout::own_channels;
    UNROLL for (int i = 0; i < kLoads; ++i) {
      values[i].load(map, {sample, map_channel, plane, pixels[i], room});
      terms[i].load(source.prologue, {sample, channel, plane, pixels[i], room});
    }
  }

  Chunk finished(const Table<Stage, kChunk>& table, int load, int pixel) const {
    if constexpr (Layout::is_copied) {
      return reinterpret_cast<const Chunk&>(values[load]);
    } else {
      float channels[kChunk];
      UNROLL for (int c = 0; c < kChunk; ++c)
        channels[c] = terms[load].apply(table, values[load](pixel, c), pixel, c);
      UNROLL for (int c = kKept; c < kChunk; ++c) channels[c] = c < room ? channels[c] : 0.f;
      return chunk_of(channels);
    }
  }

  // Calls `put(load, pixel, value)` for each of this thread's chunks.
  template <class Put>
  void unload(const Table<Stage, kChunk>& table, Put put) const {
    UNROLL for (int i = 0; i < kLoads; ++i) {
      if (!has(i)) continue;
      UNROLL for (int pixel = 0; pixel < kRun; ++pixel) put(i, pixel, finished(table, i, pixel));
    }
  }

  // Mostly, a thread's chunks lie at constant distances from its first, which saves registers.
  void stage(const Table<Stage, kChunk>& table, Chunk* patch) const {
    constexpr bool kIsLinear = Layout::phases == 1 && Layout::row_pitch == Layout::cols;
    constexpr bool kRepeats =
        Layout::rows == 1 || kLanes % kRunsInRow == 0 || kRunsInRow % kLanes == 0;
    constexpr bool kIsRegular = kIsLinear || (kRepeats && kLanes * kRun % Layout::phases == 0);
    unload(table, [&](int load, int pixel, Chunk value) {
      const int runs = kIsRegular * load * kLanes, own = lane + load * kLanes - runs;
      Chunk* first = patch + offset_in<Layout>(chunk, row_of(own), col_of(own) + pixel);
      Chunk* place = first + offset_in<Layout>(0, runs / kRunsInRow, runs % kRunsInRow * kRun);
      // Padding comes after the prologue: it is zeros, whatever that makes of a zero.
      if (Layout::is_plain) *place = value;
      else store_or_zeros(place, value.words, (plane | pixels[load]) >= 0);
    });
  }
};
