// The tiles of all samples in one line, of which each worker takes an equal share.
//
// The axis kMarch (0 planes, 1 rows, 2 columns) varies fastest. A share is walked in segments, each
// along that axis alone, so that what one step leaves behind serves the next.
#pragma once

struct Walk { long long tiles[3], total, shares; };

// In coordinates of the target.
struct Corner {
  int sample, plane, row, col;

  Corner after(int steps) const {
    return {sample, plane + (kMarch == 0) * steps, row + (kMarch == 1) * steps * kRows,
            col + (kMarch == 2) * steps * kCols};
  }
};

struct Segment { Corner corner; int length; bool begins_sample, ends_sample; };

inline unsigned start_of(const Walk& walk, int share) { return share * walk.total / walk.shares; }

// The share that has a tile.
inline int share_of(const Walk& walk, long long tile) {
  return ((tile + 1) * walk.shares - 1) / walk.total;
}

struct Share {
  unsigned first, next, end;

  Share(const Walk& walk, int share)
      : first(start_of(walk, share)), next(first), end(start_of(walk, share + 1)) {}

  bool is_done() const { return next == end; }

  Segment take(const Walk& walk) {
    unsigned at[3], line = next / unsigned(walk.tiles[kMarch]), rest = line;
    at[kMarch] = next - line * unsigned(walk.tiles[kMarch]);
    bool is_first_line = true, is_last_line = true;
    UNROLL for (int axis = 2; axis >= 0; --axis) {
      if (axis == kMarch) continue;
      const unsigned tiles = walk.tiles[axis];
      at[axis] = rest % tiles;
      rest /= tiles;
      is_first_line &= at[axis] == 0;
      is_last_line &= at[axis] == tiles - 1;
    }
    const int length = min(unsigned(walk.tiles[kMarch]) - at[kMarch], end - next);
    const bool begins_sample = next == first || is_first_line;
    next += length;
    const Corner corner = {int(rest), int(at[0]), int(at[1]) * kRows, int(at[2]) * kCols};
    return {corner, length, begins_sample, is_done() || is_last_line};
  }
};
