// Reading and writing the types of tensors, several to a memory access. 16-bit floats read as floats.
#pragma once

#include <ptx.cuh>

constexpr int kWarpSize = 32;

template <class First, class Second> constexpr bool kIsSame = false;
template <class Type> constexpr bool kIsSame<Type, Type> = true;
template <bool is_first, class First, class Second> struct Chosen { using Type = First; };
template <class First, class Second> struct Chosen<false, First, Second> { using Type = Second; };
template <bool is_first, class First, class Second> using Choice = typename Chosen<is_first, First, Second>::Type;

template <class Scalar> constexpr bool kIsHalf = kIsSame<Scalar, Half> || kIsSame<Scalar, BFloat16>;
template <class Scalar>
constexpr bool kIsInteger = !kIsHalf<Scalar> && !kIsSame<Scalar, float> && !kIsSame<Scalar, double>;

constexpr float kLargestFloat = 0x1.fffffep127f;

inline bool is_finite(float value) { return fabs(value) <= kLargestFloat; }
inline bool is_finite(double value) { return fabs(value) <= 0x1.fffffffffffffp1023; }

// A float becomes an integer by truncation, and wraps around where a plain cast would saturate.
template <class Scalar, class Real>
Scalar converted(Real value) {
  if constexpr (!kIsInteger<Scalar>) return value;
  else if constexpr (sizeof(Real) == 4 && sizeof(Scalar) < 4) return (int)value;
  else if constexpr (kIsSame<Scalar, unsigned long long>) return value < 0 ? (long long)value : (Scalar)value;
  else return (long long)value;
}

// What `converted` is to be given, for a sum that becomes an integer. See ndimage/precision.py.
template <class Integer, bool rounds_to_nearest, class Real, class Levels>
Real as_level(Real sum, const Levels& levels) {
  if constexpr (rounds_to_nearest) return fmin(fmax(rint(sum), levels.lowest), levels.highest);
  constexpr Real kLargestNudge = 0.25;
  Real nudge = sum * levels.nudge;  // Within narrower limits, it is never too large.
  if (sizeof(Integer) == 8) nudge = fmin(fmax(nudge, -kLargestNudge), kLargestNudge);
  return levels.lowest <= sum && sum <= levels.highest ? sum + nudge : sum;
}

// `size` neighbouring values that move in one instruction. Their address must be aligned to match.
// 16-bit values are held two to a word, which takes one instruction to widen each.
template <class Scalar, int size>
struct alignas(size * sizeof(Scalar)) HalfPack {
  unsigned words[size / 2];

  float operator[](int i) const { return widen(Scalar(), words[i / 2], i % 2); }

  template <class Real>
  static HalfPack of(const Real* values) {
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

  template <class Real>
  static HalfPack of(const Real* value) { return {(unsigned short)narrow(Scalar(), *value, 0)}; }
};

template <class Scalar, int size>
struct alignas(size * sizeof(Scalar) < 16 ? size * sizeof(Scalar) : 16) PlainPack {
  Scalar values[size];

  Scalar operator[](int i) const { return values[i]; }

  template <class Real>
  static PlainPack of(const Real* values) {
    PlainPack pack;
    UNROLL for (int i = 0; i < size; ++i) pack.values[i] = converted<Scalar>(values[i]);
    return pack;
  }
};

template <class Scalar, int size> struct PackFor { using Type = PlainPack<Scalar, size>; };
template <int size> struct PackFor<Half, size> { using Type = HalfPack<Half, size>; };
template <int size> struct PackFor<BFloat16, size> { using Type = HalfPack<BFloat16, size>; };
template <class Scalar, int size> using Pack = typename PackFor<Scalar, size>::Type;

// The pack at `address` if `wanted`, and otherwise zeros, without touching memory.
template <int size, class Scalar>
Pack<Scalar, size> load(const Scalar* address, bool wanted = true) {
  Pack<Scalar, size> pack = {};
  if (wanted) pack = *reinterpret_cast<const Pack<Scalar, size>*>(address);
  return pack;
}

template <int size, class Scalar, class Real>
void store(Scalar* address, const Real* values) {
  *reinterpret_cast<Pack<Scalar, size>*>(address) = Pack<Scalar, size>::of(values);
}
