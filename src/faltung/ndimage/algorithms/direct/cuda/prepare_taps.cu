// What ../pivots.py does on the host, for weights that are on the GPU. One block runs it.
// Constants: Weight and Real, the types of the weights and of the taps; kThreads.
#include <scalar.cuh>

#include "taps.cuh"

constexpr double kSubstantial = 0x1p-8, kSumTolerance = 0x1p-49;
constexpr double kExtreme = sizeof(Real) == 4 ? 0x1p64 : 0x1p960;
constexpr float kFalloff = 8;

struct Pointers {
  const Weight* weights;
  Header* header;  // The taps follow it.
};

struct Extent { long long planes, rows, cols; };

struct Params {
  Extent filter, group, ideals[kMostSamples];
  long long has_pivots, divisor;
};

// A place for a sample. Its score is the least magnitude that any output of a group gives it.
struct Place {
  Weight merit = -1, score = -1;
  int tap = 0;

  Place better(Place other) const {
    return other.merit > merit || (other.merit == merit && other.tap < tap) ? other : *this;
  }
};

struct Survey {
  double sum = 0, magnitude = 0;
  Weight least = 1, most = 0;
  Place shared, own;  // the best for a group, and for a single output

  void add(const Survey& other) {
    sum += other.sum;
    magnitude += other.magnitude;
    least = fmin(least, other.least);
    most = fmax(most, other.most);
    shared = shared.better(other.shared);
    own = own.better(other.own);
  }
};

// The squared distance of a tap from a sample's ideal place, in lengths of the filter.
inline float distance(const Extent& filter, int tap, const Extent& ideal) {
  const int cols = filter.cols, rows = filter.rows, planes = filter.planes;
  const float deep = (tap / cols / rows + 0.5f) / planes - ideal.planes / 8.f;
  const float down = (tap / cols % rows + 0.5f) / rows - ideal.rows / 8.f;
  const float across = (tap % cols + 0.5f) / cols - ideal.cols / 8.f;
  return deep * deep + down * down + across * across;
}

inline Weight shared_score(const Weight* weights, const Params& params, int tap) {
  const int cols = params.filter.cols, rows = params.filter.rows;
  const Extent& group = params.group;
  if (tap % cols < group.cols - 1 || tap / cols % rows < group.rows - 1 ||
      tap / cols / rows < group.planes - 1)
    return -1;
  Weight score = fabs(weights[tap]);
  ROLLED for (int plane = 0; plane < (int)group.planes; ++plane)
    ROLLED for (int row = 0; row < (int)group.rows; ++row)
      ROLLED for (int col = 0; col < (int)group.cols; ++col)
        score = fmin(score, fabs(weights[tap - (plane * rows + row) * cols - col]));
  return score;
}

inline double power_of_two_above(double magnitude) {
  const long long exponent = __double_as_longlong(magnitude) & 0x7ff0000000000000;
  return exponent ? 2 * __longlong_as_double(exponent) : 1;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    prepare_taps(const Pointers pointers, const __grid_constant__ Params params) {
  alignas(Survey) __shared__ char memory[kThreads * sizeof(Survey)];
  Survey* const surveys = reinterpret_cast<Survey*>(memory);
  const int count = params.filter.planes * params.filter.rows * params.filter.cols;

  // Each sample has its share of the threads, which survey all the taps between them.
  const Extent ideal = params.ideals[threadIdx.x % kMostSamples];
  Survey own;
  ROLLED for (int tap = threadIdx.x / kMostSamples; tap < count; tap += kThreads / kMostSamples) {
    const Weight weight = pointers.weights[tap], magnitude = fabs(weight);
    const Weight score = shared_score(pointers.weights, params, tap);
    const Weight remoteness = 1 + kFalloff * distance(params.filter, tap, ideal);
    const Place shared = {score / remoteness, score, tap};
    const Place single = {magnitude / remoteness, magnitude, tap};
    own.add({weight, magnitude, magnitude, magnitude, shared, single});
  }
  surveys[threadIdx.x] = own;
  ROLLED for (int half = kThreads / 2; half >= kMostSamples; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) surveys[threadIdx.x].add(surveys[threadIdx.x + half]);
  }
  __syncthreads();

  const Survey& all = surveys[0];
  const bool is_tiny = 0 < all.most && all.most < 1 / kExtreme;
  const bool is_extreme = is_tiny || all.most > kExtreme || !is_finite(all.magnitude);
  const double power = params.has_pivots ? power_of_two_above(all.magnitude) : 1, factor = 1 / power;
  ROLLED for (int tap = threadIdx.x; tap < count; tap += kThreads) {
    if (is_extreme) reinterpret_cast<double*>(pointers.header + 1)[tap] = pointers.weights[tap];
    else reinterpret_cast<Real*>(pointers.header + 1)[tap] = pointers.weights[tap] * factor;
  }
  if (threadIdx.x > 0) return;

  const bool is_whole = fabs(all.sum - rint(all.sum)) <= kSumTolerance * all.magnitude;
  bool is_usual = Real(all.least * factor) != 0;
  UNROLL for (int i = 0; i < kMostSamples; ++i)
    is_usual &= surveys[i].shared.score >= kSubstantial * all.most;
  Header& header = *pointers.header;
  header.divisor = params.divisor;
  header.gain = is_whole ? rint(all.sum) : all.sum;
  header.scale = 2 * power;
  header.method = is_extreme ? kPlain : is_usual ? kUsual : kGeneral;
  UNROLL for (int i = 0; i < kMostSamples; ++i)
    header.samples[i] = is_usual ? surveys[i].shared.tap : surveys[i].own.tap;
}
