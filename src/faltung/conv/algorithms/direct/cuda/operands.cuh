// Reading and writing tensors that have samples, channels and pixels. operands.py is the host side.
//
// At compile time each has an `Access`: its Scalar, whether it is_given, whether it varies
// by_channel and by_pixel, whether it is_last (channels), and the `pack` that one load can move.
#pragma once

#include <borders.cuh>

// Coordinate c of a kernel is position `first + step * c` of the feature map. Strides count pixels.
struct Axis { long long size, stride, first, step; };
struct Grid { Axis planes, rows, cols; };

constexpr int kOutside = -1;

// The pixels from the start of the axis to where a coordinate reads, or kOutside.
template <Border border = Border::constant>
int along(const Axis& axis, int coordinate) {
  const int position = int(axis.first) + int(axis.step) * coordinate, size = axis.size;
  if (border != Border::constant) return resolve_near(position, size, border) * int(axis.stride);
  return unsigned(position) < unsigned(size) ? position * int(axis.stride) : kOutside;
}

// The sum of two results of `along`.
inline int joined(int outer, int inner) { return (outer | inner) < 0 ? kOutside : outer + inner; }

// Strides count bytes.
struct Map { char* data; long long sample_stride, channel_stride, pixel_stride; };

// Where a fragment begins: `plane` and `pixel` add up, and either may be kOutside. It has `room`
// channels before the tensor's end.
struct Place { int sample, channel, plane, pixel, room; };

// The channels from `channel` on. Where `piece`s divide them, it is a constant that no load tests.
template <int channels, int piece>
int room_after(int channel) { return channels % piece ? channels - channel : piece; }

// A few adjacent channels of a few adjacent pixels, in registers.
template <class Access, int pixels, int channels>
struct Fragment {
  using Scalar = typename Access::Scalar;
  static constexpr int kChannels = Access::by_channel ? channels : 1;
  static constexpr int kInner = Access::is_last ? kChannels : pixels;
  static constexpr int kPack = Access::pack < kInner ? Access::pack : kInner;
  static constexpr int kPacks = pixels * kChannels / kPack;

  Pack<Scalar, kPack> packs[kPacks];

  static constexpr int pixel_of(int i) { return Access::is_last ? i / kChannels : i % pixels; }
  static constexpr int channel_of(int i) { return Access::is_last ? i % kChannels : i / pixels; }

  static Pack<Scalar, kPack>* address(const Map& map, Place place, int pack) {
    const long long channel_stride = Access::is_last ? sizeof(Scalar) : map.channel_stride;
    const unsigned pixel_stride = Access::is_last ? map.pixel_stride : sizeof(Scalar);
    const int pixel = pixel_of(pack * kPack), channel = channel_of(pack * kPack);
    char* line = map.data + place.sample * map.sample_stride + place.channel * channel_stride;
    const unsigned index = unsigned(place.plane) + place.pixel;
    char* first =
        Access::is_last
            ? advanced(line, index + pixel, pixel_stride) + channel * sizeof(Scalar)
            : advanced(line + channel * channel_stride, index, pixel_stride) +
                  pixel * sizeof(Scalar);
    return reinterpret_cast<Pack<Scalar, kPack>*>(first);
  }

  // What the fragments of a plane have in common is worked out once, which leaves one comparison.
  static bool exists(Place place, int pack) {
    const bool has_line = place.plane >= 0 && channel_of(pack * kPack) < place.room;
    return place.pixel >= opaque(has_line ? 0 : 0x7fffffff);
  }

  static Fragment of(const float (&values)[pixels][channels]) {
    Fragment fragment;
    UNROLL for (int pack = 0; pack < kPacks; ++pack) {
      float some[kPack];
      UNROLL for (int i = 0; i < kPack; ++i)
        some[i] = values[pixel_of(pack * kPack + i)][channel_of(pack * kPack + i)];
      fragment.packs[pack] = Pack<Scalar, kPack>::of(some);
    }
    return fragment;
  }

  float operator()(int pixel, int channel) const {
    channel *= Access::by_channel;
    const int i = Access::is_last ? pixel * kChannels + channel : channel * pixels + pixel;
    return packs[i / kPack][i % kPack];
  }

  // What does not exist reads as zeros.
  void load(const Map& map, Place place) {
    if constexpr (Access::by_pixel) {
      UNROLL for (int pack = 0; pack < kPacks; ++pack)
        packs[pack] = load_now_or_zeros(address(map, place, pack), exists(place, pack));
    }
  }

  void store(const Map& map, Place place) const {
    UNROLL for (int pack = 0; pack < kPacks; ++pack)
      store_if(address(map, place, pack), packs[pack], exists(place, pack));
  }
};
