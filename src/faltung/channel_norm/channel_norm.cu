// A norm of each row of a matrix. kLanes neighbouring threads hold a row, and take its packs in turn.
// The host declares Source, Target, kChannels, kPack, kIsCentred, kIsUnitLength, kEps and activation.

constexpr int kSteps = (kChannels / kPack + kLanes - 1) / kLanes;

struct Pointers {
  const Source* source;
  const float *scale, *shift;
  Target* target;
};

struct Params { long long rows; };

inline float sum_over_row(float sum) {
  UNROLL for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
  return sum;
}

inline float reciprocal_deviation(float squares) {
  if constexpr (kIsUnitLength) return 1 / larger(sqrtf(squares), kEps);
  else return 1 / sqrtf(squares / kChannels + kEps);
}

extern "C" __global__ void __launch_bounds__(kThreads) channel_norm(const Pointers pointers, const Params params) {
  const long long row = (long long)blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  const auto channel = [](int step) { return (step * kLanes + threadIdx.x % kLanes) * kPack; };
  // Threads past the last row stay, since a shuffle needs the whole warp.
  const auto has = [&](int step) { return row < params.rows && channel(step) < kChannels; };

  Pack<Source, kPack> x[kSteps];
  UNROLL for (int step = 0; step < kSteps; ++step)
    x[step] = load<kPack>(pointers.source + row * kChannels + channel(step), has(step));

  float mean = 0, squares = 0;
  if constexpr (kIsCentred) {
    UNROLL for (int i = 0; i < kSteps * kPack; ++i) mean += x[i / kPack][i % kPack];
    mean = sum_over_row(mean) / kChannels;
  }
  UNROLL for (int i = 0; i < kSteps * kPack; ++i) {
    const float deviation = has(i / kPack) ? x[i / kPack][i % kPack] - mean : 0;
    squares = fma(deviation, deviation, squares);
  }
  const float factor = reciprocal_deviation(sum_over_row(squares));

  UNROLL for (int step = 0; step < kSteps; ++step) {
    if (!has(step)) break;
    const auto scale = load<kPack>(pointers.scale + channel(step));
    const auto shift = load<kPack>(pointers.shift + channel(step));
    float y[kPack];
    UNROLL for (int i = 0; i < kPack; ++i) y[i] = activation(fma((x[step][i] - mean) * factor, scale[i], shift[i]));
    store<kPack>(pointers.target + row * kChannels + channel(step), y);
  }
}
