// The formula of a `Prologue` in fusion/stages.py. It serves the epilogue and its slope too.
//
// A `Stage` has an Access for each term, and the activation. Terms that vary from pixel to pixel
// are loaded with the values. The others are read once for each sample, into a table.
#pragma once

#include "operands.cuh"

#define EACH_TERM(DO) \
  DO(mean) DO(scale) DO(pixel_scale) DO(other) DO(other_mean) DO(other_scale) DO(shift) DO(gate)

struct StageMaps { Map mean, scale, pixel_scale, other, other_mean, other_scale, shift, gate; };

// Whether some term has one value for all channels of a pixel, even for those that do not exist.
#define SPANS_CHANNELS(term) (Stage::term::by_pixel && !Stage::term::by_channel) ||
template <class Stage>
constexpr bool kSpansChannels = EACH_TERM(SPANS_CHANNELS) false;
#undef SPANS_CHANNELS

template <class Access, int channels>
struct alignas(16) Coefficients {
  static constexpr bool kIsUsed = Access::is_given && !Access::by_pixel;
  float values[kIsUsed ? channels : 1];

  float operator[](int i) const { return values[kIsUsed ? i : 0]; }

  void load(int i, const Map& map, int sample, int channel, bool exists) {
    const char* at = map.data + sample * map.sample_stride + channel * map.channel_stride;
    using Scalar = typename Access::Scalar;
    if (kIsUsed) values[i] = ::load<1>(reinterpret_cast<const Scalar*>(at), exists)[0];
  }

  template <int size>
  Coefficients<Access, size> part(int first) const {
    if constexpr (kIsUsed && size % 4 == 0) {
      return *reinterpret_cast<const Coefficients<Access, size>*>(values + first);
    } else {
      Coefficients<Access, size> part = {};
      UNROLL for (int i = 0; i < size * kIsUsed; ++i) part.values[i] = values[first + i];
      return part;
    }
  }
};

template <class Stage, int channels>
struct Table {
#define DECLARE(term) Coefficients<typename Stage::term, channels> term;
  EACH_TERM(DECLARE)
#undef DECLARE

  void load(int i, const StageMaps& maps, int sample, int channel, bool exists) {
#define LOAD(term) term.load(i, maps.term, sample, channel, exists);
    EACH_TERM(LOAD)
#undef LOAD
  }

  // Brings some channels from shared memory to registers.
  template <int size>
  Table<Stage, size> part(int first) const {
#define PART(term) term.template part<size>(first),
    return {EACH_TERM(PART)};
#undef PART
  }
};

template <class Stage, int pixels, int channels>
struct Terms {
#define DECLARE(term) Fragment<typename Stage::term, pixels, channels> term;
  EACH_TERM(DECLARE)
#undef DECLARE

  void load(const StageMaps& maps, Place place) {
#define LOAD(term) term.load(maps.term, place);
    EACH_TERM(LOAD)
#undef LOAD
  }

#define TERM(term, otherwise) \
  (!Stage::term::is_given  ? otherwise \
   : Stage::term::by_pixel ? term(pixel, channel) \
                           : table.term[channel])

  float centred(const Table<Stage, channels>& table, float x, int pixel, int channel) const {
    return x - TERM(mean, 0.f);
  }

  float scaled(const Table<Stage, channels>& table, float x, int pixel, int channel) const {
    return x * TERM(scale, 1.f);
  }

  // Adding -0 changes nothing, so the compiler drops it.
  float apply(const Table<Stage, channels>& table, float x, int pixel, int channel) const {
    x = scaled(table, centred(table, x, pixel, channel), pixel, channel) * TERM(pixel_scale, 1.f);
    x += TERM(shift, -0.f);
    if (Stage::other::is_given)
      x += (TERM(other, 0.f) - TERM(other_mean, 0.f)) * TERM(other_scale, 1.f);
    return Stage().activation(x) * TERM(gate, 1.f);
  }
#undef TERM
};
