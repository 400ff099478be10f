// What the bf16 kernel of `measure` needs to sum along rows and down columns as well. Squares are
// added in fp32, a few at a time, so values that are faint or huge are left to channels.hpp.
//
// That kernel holds V blocks of N in N vectors, a block to a lane. Columns keep that order here.
#pragma once

#include "bf16_words.hpp"
#include "compare.hpp"

namespace fpq {
namespace {

// Whether fp32 can sum the squares of some values, and of their errors. An error that is not zero
// is at least 2^-25 of its value. `least` is the lane-by-lane minimum of their zero_last() sizes.
FPQ_INLINE bool squares_fit(vs least, float amax) {
  const vs faint = zero_last(splat16(int(bits(0x1p-38f) >> 16)));
  return !any(vi(least < faint) != 0) && amax <= 0x1p50f;
}

// A sum of squares for each column of a LinePiece.
template <int N>
class ColumnSums {
 public:
  // Terms are added here, and must be settled before any lane has more than kMaxTerms.
  vf recent[kLinePieceCols / V] = {};

  void settle(int groups) {
    for (int i = 0; i < groups * N; ++i) settled_[i] += widen(recent[i]), recent[i] = vf{};
  }

  // Adds the settled sums to `out`, in the order of the columns.
  void add_to(double* out, unsigned cols) const {
    for (unsigned col = 0; col < cols; ++col)
      out[col] += settled_[col / (V * N) * N + col % N][int(col / N % V)];
  }

 private:
  Wide settled_[kLinePieceCols / V] = {};
};

// Sums the squares and finds the amaxes of a LinePiece's values, a row at a time.
template <int N>
class LineValues {
 public:
  ColumnSums<N> columns;

  // Adds a row, which is `count` groups that each have N / 2 vectors of `sizes`.
  template <class Group>
  FPQ_INLINE void add_row(const Group* groups, int count, double& row_squares, float& row_amax) {
    Wide total{};
    vs top{};
    for (int g = 0; g < count; ++g) {
      vf low_squares{}, high_squares{};
      for (int k = 0, i = g * N / 2; k < N / 2; ++k, ++i) {
        const vs sizes = groups[g].sizes[k];
        const vf low = BF16::low(vu(sizes)), high = BF16::high(vu(sizes));
        columns.recent[2 * i] = mul_add(low, low, columns.recent[2 * i]);
        columns.recent[2 * i + 1] = mul_add(high, high, columns.recent[2 * i + 1]);
        low_squares = mul_add(low, low, low_squares);
        high_squares = mul_add(high, high, high_squares);
        col_amax_[i] = max(col_amax_[i], sizes);
        top = max(top, sizes);
      }
      total += widen(low_squares + high_squares);
    }
    row_squares = total.sum();
    row_amax = lane_max(larger_half(top));
  }

  // Adds the columns' settled sums to `out`, and raises their amaxes there.
  void add_to(const LineSums& out, unsigned cols) const {
    columns.add_to(out.col_squares, cols);
    for (unsigned col = 0; col < cols; ++col) {
      const vs& pairs = col_amax_[(col / (V * N) * N + col % N) / 2];
      const float amax = from_bits(u32(pairs[col / N % V * 2 + col % 2]) << 16);
      out.col_amax[col] = greater(out.col_amax[col], amax);
    }
  }

 private:
  vs col_amax_[kLinePieceCols / (2 * V)] = {};
};

}  // namespace
}  // namespace fpq
