// The second pass of a split reduction: adds float32 parts in a fixed order, so that the result has
// the same bits on every run. Constants: Scalar, and kWarps, the warps that share out the parts.

struct Pointers {
  const float* parts;  // [part][element]
  Scalar* total;
};

struct Job { long long parts, elements; };

extern "C" __global__ void __launch_bounds__(kWarps * kWarpSize)
    sum_parts(const Pointers pointers, const Job job) {
  __shared__ float warp_sums[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const long long element = (long long)blockIdx.x * kWarpSize + lane;

  float sum = 0;
  if (element < job.elements) {
    _Pragma("unroll 8") for (int part = warp; part < (int)job.parts; part += kWarps)
      sum += pointers.parts[part * job.elements + element];
  }
  warp_sums[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || element >= job.elements) return;
  UNROLL for (int other = 1; other < kWarps; ++other) sum += warp_sums[other][lane];
  store<1>(pointers.total + element, &sum);
}
