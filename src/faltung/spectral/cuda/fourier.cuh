// Fourier transforms in float64 of a few lines at a time, by one thread block.
//
// A line of n points has n / 8 threads. It goes through two to four stages of butterflies, with an
// exchange in shared memory between them. The last stage has radix 8, so each thread ends with eight
// points of the spectrum in registers:
//
//   forward    global ──radix 8──▶ shared ──radix 5──▶ shared ──radix 8──▶ registers     (n = 320)
//   backward   global ◀─radix 8─── shared ◀─radix 5─── shared ◀─radix 8─── registers
//
// The spectrum is in digit-reversed order, which a product of two spectra does not mind. `backward`
// is the transpose of `forward`, so it inverts it but for a conjugation and a factor of n.
#pragma once

struct alignas(16) Complex { double re, im; };

inline Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
inline Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
inline Complex conjugate(Complex a) { return {a.re, -a.im}; }

constexpr Complex quarter_turns(Complex a, int count) {
  const Complex turned = count % 2 ? Complex{a.im, -a.re} : a;
  return count % 4 < 2 ? turned : Complex{-turned.re, -turned.im};
}

// exp(-2πi k / n), by Taylor's series about the nearest quarter turn.
constexpr Complex root_of_unity(int k, int n) {
  const int quarters = (8 * k + n) / (2 * n);
  const double angle = 1.5707963267948966 * (4 * k - quarters * n) / n;
  double cosine = 1, sine = 1;
  for (int power = 20; power > 0; power -= 2) {
    cosine = 1 - cosine * angle * angle / (power * (power - 1));
    sine = 1 - sine * angle * angle / (power * (power + 1));
  }
  return quarter_turns({cosine, -sine * angle}, quarters);
}

template <int n>
struct Roots {
  Complex of[n] = {};
  constexpr Roots() { for (int k = 0; k < n; ++k) of[k] = root_of_unity(k, n); }
};

template <int n> __device__ constexpr Roots<n> kRoots;

// For a k that is known at compile time.
template <int n>
inline Complex times_root(Complex a, int k) {
  return 4 * k % n == 0 ? quarter_turns(a, 4 * k / n) : a * kRoots<n>.of[k % n];
}

// The transform of n points in registers.
template <int n>
inline void butterfly(Complex (&x)[n]) {
  if constexpr (n > 1) {
    constexpr int prime = n % 2 == 0 ? 2 : n % 3 == 0 ? 3 : n, rest = n / prime;
    Complex parts[prime][rest];
    UNROLL for (int i = 0; i < n; ++i) parts[i % prime][i / prime] = x[i];
    UNROLL for (int part = 0; part < prime; ++part) {
      butterfly(parts[part]);
      UNROLL for (int k = 0; k < rest; ++k) parts[part][k] = times_root<n>(parts[part][k], part * k);
    }
    UNROLL for (int k = 0; k < n; ++k) {
      x[k] = parts[0][k % rest];
      UNROLL for (int part = 1; part < prime; ++part)
        x[k] = x[k] + times_root<prime>(parts[part][k % rest], part * (k / rest));
    }
  }
}

// Multiplies x[k] by exp(-2πi j k / span). Loads are scarcer than products, so only powers of 2 are loaded.
template <int span, int radix>
inline void twiddle(Complex (&x)[radix], int j) {
  Complex factors[radix];
  UNROLL for (int k = 1, power = 1; k < radix; ++k) {
    if (k == 2 * power) power = k;
    factors[k] = k == 1   ? kRoots<span>.of[j]
                 : k == 2 ? kRoots<span / 2>.of[j]
                 : k == 4 ? kRoots<span / 4>.of[j]
                          : factors[power] * factors[k - power];
    x[k] = x[k] * factors[k];
  }
}

constexpr int kPoints = 8;  // of a thread
using Points = Complex[kPoints];

// Of the stage that splits transforms of `span` points.
constexpr int radix_of(int span) {
  const int rest = span / kPoints;
  return rest == 1 ? kPoints : rest <= 8 ? rest : rest % 8 == 0 ? 8 : rest % 5 == 0 ? 5 : 4;
}

// The frequency that `forward` leaves at this place.
template <int span>
inline int frequency(int place) {
  constexpr int radix = radix_of(span), rest = span / radix;
  if constexpr (rest == 1) return place;
  else return place / rest + radix * frequency<rest>(place % rest);
}

// Neighbouring threads read neighbouring addresses: along a line if it is contiguous, else across lines.
template <int length, int lines, bool is_contiguous>
struct Transform {
  static constexpr int kThreadsOfLine = length / kPoints, kThreads = lines * kThreadsOfLine;

  static unsigned line() { return is_contiguous ? threadIdx.x / kThreadsOfLine : threadIdx.x % lines; }
  static unsigned thread() { return is_contiguous ? threadIdx.x % kThreadsOfLine : threadIdx.x / lines; }

  // `load(i)` gives point i. The thread's results have the places from kPoints * thread() on.
  template <class Load>
  static void forward(Load load, Points& x) {
    forward_from<length>(load);
    UNROLL for (int k = 0; k < kPoints; ++k) x[k] = shared(kPoints * thread() + k);
    butterfly(x);
  }

  template <class Store>
  static void backward(Points& x, Store store) {
    butterfly(x);
    UNROLL for (int k = 0; k < kPoints; ++k) shared(kPoints * thread() + k) = x[k];
    backward_to<length>(store);
  }

 private:
  // A gap after every eight points keeps the last stage free of bank conflicts.
  static Complex& shared(unsigned place) {
    const int padded = place + place / kPoints;
    return dynamic_shared<Complex>()[is_contiguous ? line() * (length + kThreadsOfLine) + padded : padded * lines + line()];
  }

  // Calls `work(first, j)` for the thread's butterflies, whose points are span / radix apart.
  template <int span, class Work>
  static void for_each_butterfly(Work work) {
    constexpr unsigned count = length / radix_of(span), rest = span / radix_of(span);
    UNROLL for (unsigned before = 0; before < count; before += kThreadsOfLine) {
      const unsigned number = before + unknown(thread());  // In a loop, twiddle factors would fill the registers.
      if (before + kThreadsOfLine <= count || number < count) work(number / rest * span + number % rest, number % rest);
    }
  }

  template <int span, class Load>
  static void forward_from(Load load) {
    constexpr int radix = radix_of(span), rest = span / radix;
    for_each_butterfly<span>([&](int first, int j) {
      Complex x[radix];
      UNROLL for (int k = 0; k < radix; ++k) x[k] = load(first + k * rest);
      butterfly(x);
      twiddle<span>(x, j);
      UNROLL for (int k = 0; k < radix; ++k) shared(first + k * rest) = x[k];
    });
    __syncthreads();
    if constexpr (rest > kPoints) forward_from<rest>([](int place) { return shared(place); });
  }

  template <int span, class Store>
  static void backward_to(Store store) {
    constexpr int radix = radix_of(span), rest = span / radix;
    if constexpr (rest > kPoints) backward_to<rest>([](int place, Complex x) { shared(place) = x; });
    __syncthreads();
    for_each_butterfly<span>([&](int first, int j) {
      Complex x[radix];
      UNROLL for (int k = 0; k < radix; ++k) x[k] = shared(first + k * rest);
      twiddle<span>(x, j);
      butterfly(x);
      UNROLL for (int k = 0; k < radix; ++k) store(first + k * rest, x[k]);
    });
  }
};
