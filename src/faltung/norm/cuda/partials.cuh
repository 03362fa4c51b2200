// Partial sums, and merging them in a fixed order. The host declares kThreads.
#pragma once

// The mean and the sum of squared deviations of `count` values, for each of `width` columns.
template <int width>
struct Moments {
  float count, first[width], second[width];

  // As Chan, Golub and LeVeque do, so that a large mean cancels no digits.
  void add(const Moments& other) {
    if (other.count == 0) return;
    const float share = other.count / (count + other.count);
    UNROLL for (int i = 0; i < width; ++i) {
      const float distance = other.first[i] - first[i];
      first[i] += distance * share;
      second[i] += other.second[i] + distance * (distance * share * count);
    }
    count += other.count;
  }
};

// Two plain sums. The count keeps the size odd, and so shared memory free of bank conflicts.
template <int width>
struct Sums {
  float count, first[width], second[width];

  void add(const Sums& other) {
    UNROLL for (int i = 0; i < width; ++i) {
      first[i] += other.first[i];
      second[i] += other.second[i];
    }
  }
};

// The total of a team, whose members are so many threads `apart`, in its member 0.
// A member writes its place only once, so one barrier in each round is enough.
template <class Partial>
Partial team_total(Partial own, unsigned member, unsigned members, unsigned apart) {
  __shared__ Partial places[kThreads];
  while (members > 1) {
    const unsigned kept = (members + 1) / 2;
    if (member >= kept && member < members) places[threadIdx.x] = own;
    __syncthreads();
    if (member + kept < members) own.add(places[threadIdx.x + kept * apart]);
    members = kept;
  }
  return own;
}

struct Partials { float *first, *second, *counts; };

// Merges a block's walkers, and stores their split of each column.
template <class Partial, class AnyWalker, class Walk>
void store_split(Partial own, const AnyWalker& walker, const Walk& walk, unsigned apart, const Partials& partials) {
  own = team_total(own, walker.member, walk.walkers, apart);
  if (walker.member > 0 || !walker.has_column) return;
  const long long column = walker.sample * walk.columns + walker.column;
  UNROLL for (int i = 0; i < sizeof(own.first) / sizeof(float); ++i) {
    partials.first[(column + i) * walk.splits + walker.split] = own.first[i];
    partials.second[(column + i) * walk.splits + walker.split] = own.second[i];
  }
  if (column == 0) partials.counts[walker.split] = own.count;
}
