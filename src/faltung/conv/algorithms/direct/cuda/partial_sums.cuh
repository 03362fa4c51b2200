// What a block of direct_wgrad.cu holds of the weight's gradient: a matrix, in products of 64 rows
// and panels of kWidth columns.
//
//     rows:    [plane tap][row tap][column tap][kInputs]
//     columns: [panel][stacked tap, the last first][kPanelOutputs]
//
// Along one axis of the filter, each tap of the matrix's rows stands for kStack that are stacked in
// its columns. If those are row taps, there is one panel, and kColStacking is 0. If they are column
// taps, each panel has 8 outputs, and kColStacking is their dilation.
//
// In memory the sums lie as in registers: [share][slice][product][8 columns][thread], in quads.
#pragma once

struct alignas(16) Quad { float values[4]; };

// An octet is 8 rows of the matrix: adjacent inputs of one tap. direct_wgrad.cu has a diagram.
constexpr int kOctets = Planes::taps * Rows::taps * Cols::taps * kInputs / 8;
constexpr int kProducts = (kOctets + 7) / 8;
constexpr int kPanelOutputs = kColStacking ? 8 : kOutputs, kPanels = kOutputs / kPanelOutputs;
constexpr int kWidth = kStack * kPanelOutputs;
constexpr int kProductQuads = kPanels * kWidth / 8 * 128, kSliceQuads = kProducts * kProductQuads;

struct Octet { int plane, row, col, input; };

// A warp has two octets of each product.
inline int octet_number(int product, int thread, int half) {
  return product * 8 + thread / 32 * 2 + half;
}

inline Octet octet_at(unsigned number) {
  const unsigned tap = number / (kInputs / 8);
  return {int(tap / Cols::taps / Rows::taps), int(tap / Cols::taps % Rows::taps),
          int(tap % Cols::taps), int(number % (kInputs / 8) * 8)};
}
