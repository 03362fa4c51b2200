// Reading and writing float32, float16 and bfloat16 as floats, several to a memory access.
#pragma once

#include <ptx.cuh>

constexpr int kWarpSize = 32;

// `size` neighbouring values that move in one instruction. Their address must be aligned to match.
// 16-bit values are held two to a word, which takes one instruction to widen each.
template <class Scalar, int size>
struct alignas(size * sizeof(Scalar)) HalfPack {
  unsigned words[size / 2];

  float operator[](int i) const { return widen(Scalar(), words[i / 2], i % 2); }

  static HalfPack of(const float* values) {
    HalfPack pack;
    UNROLL for (int i = 0; i < size / 2; ++i)
      pack.words[i] = narrow(Scalar(), values[2 * i], values[2 * i + 1]);
    return pack;
  }
};

template <class Scalar>
struct HalfPack<Scalar, 1> {
  unsigned short bits;

  float operator[](int) const { return widen(Scalar(), bits, 0); }

  static HalfPack of(const float* value) { return {(unsigned short)narrow(Scalar(), *value, 0)}; }
};

template <int size>
struct alignas(size < 4 ? size * sizeof(float) : 16) FloatPack {
  float values[size];

  float operator[](int i) const { return values[i]; }

  static FloatPack of(const float* values) {
    FloatPack pack;
    UNROLL for (int i = 0; i < size; ++i) pack.values[i] = values[i];
    return pack;
  }
};

template <class Scalar, int size> struct PackFor { using Type = HalfPack<Scalar, size>; };
template <int size> struct PackFor<float, size> { using Type = FloatPack<size>; };
template <class Scalar, int size> using Pack = typename PackFor<Scalar, size>::Type;

// The pack at `address` if `wanted`, and otherwise zeros, without touching memory.
template <int size, class Scalar>
Pack<Scalar, size> load(const Scalar* address, bool wanted = true) {
  Pack<Scalar, size> pack = {};
  if (wanted) pack = *reinterpret_cast<const Pack<Scalar, size>*>(address);
  return pack;
}

template <int size, class Scalar>
void store(Scalar* address, const float* values) {
  *reinterpret_cast<Pack<Scalar, size>*>(address) = Pack<Scalar, size>::of(values);
}
