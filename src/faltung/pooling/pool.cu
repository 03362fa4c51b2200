// Pooling of dense channels-last images. A thread takes kPack channels of one target pixel.
// The host declares Scalar, kPack, kIsMean, and Rows and Cols with their taps, stride and padding.

constexpr int kTaps = Rows::taps * Cols::taps;

struct Pointers {
  const Scalar* source;
  Scalar* target;
};

struct Job { long long threads, source_packs, packs, source_rows, source_cols, rows, cols; };

extern "C" __global__ void __launch_bounds__(kThreads) pool(const Pointers pointers, const Job job) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= job.threads) return;
  const unsigned pixel = thread / (unsigned)job.packs, pack = thread % (unsigned)job.packs;
  const unsigned line = pixel / (unsigned)job.cols, sample = line / (unsigned)job.rows;
  const int top = line % (unsigned)job.rows * Rows::stride - Rows::padding;
  const int left = pixel % (unsigned)job.cols * Cols::stride - Cols::padding;
  // A tap in the padding repeats the nearest pixel, which is in the window too. A mean has none.
  const auto clamp = [](int place, int size) { return unsigned(place < 0 ? 0 : min(place, size - 1)); };

  float pooled[kPack] = {};
  if (pack < job.source_packs) {
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const unsigned row = sample * job.source_rows + clamp(top + tap / Cols::taps, job.source_rows);
      const unsigned place = row * job.source_cols + clamp(left + tap % Cols::taps, job.source_cols);
      const auto values = load<kPack>(pointers.source + (place * (unsigned)job.source_packs + pack) * kPack);
      UNROLL for (int i = 0; i < kPack; ++i)
        pooled[i] = kIsMean ? pooled[i] + values[i] : tap ? larger(pooled[i], values[i]) : values[i];
    }
  }
  if constexpr (kIsMean) UNROLL for (float& sum : pooled) sum /= kTaps;
  store<kPack>(pointers.target + thread * kPack, pooled);
}
