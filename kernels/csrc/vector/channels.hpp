// Sums along the rows and down the columns of a piece of a matrix. They are in fp64, so that a
// faint row beside a large one keeps its figures. NaN and Inf are taken as zero.
#pragma once

#include "dtypes.hpp"
#include "transpose.hpp"

namespace fpq {
namespace {

// A line of `count` items, read as vectors of fp32. The last is padded with zeros.
template <class T>
class Line {
 public:
  Line(const char* data, int count) : data_(data), whole_(count / V) {
    if (count % V == 0) return;
    std::memset(tail_, 0, sizeof tail_);
    std::memcpy(tail_, data + whole_ * V * T::bytes, std::size_t(count % V) * T::bytes);
  }

  FPQ_INLINE vf operator[](int i) const {
    return T::low(load_items<T::bytes>(i < whole_ ? data_ + i * V * T::bytes : tail_));
  }

 private:
  const char* data_;
  int whole_;
  char tail_[V * T::bytes];
};

FPQ_INLINE vf finite_part(vf x) { return keep(abs(x) < kInf, x); }

// Adds up the squares of x, or of x - q if `Errors`. Unless `careful`, it gives up at a NaN or Inf,
// before any column's total has changed, and returns false.
template <class T, bool Errors>
bool add_lines(const LinePiece& piece, bool careful) {
  const int vectors = ceil_div(piece.cols, V);
  Wide col_squares[kLinePieceCols / V];
  vf col_amax[kLinePieceCols / V];
  for (int i = 0; i < vectors; ++i) col_squares[i] = Wide{}, col_amax[i] = vf{};
  for (int r = 0; r < piece.rows; ++r) {
    const char* row = piece.values + r * piece.row_stride;
    const Line<T> x(row, piece.cols);
    const Line<FP32> q(reinterpret_cast<const char*>(piece.decoded + Errors * r * kDecodedPitch),
                       Errors * piece.cols);
    Wide row_squares{};
    vf row_amax{};
    for (int i = 0; i < vectors; ++i) {
      if (!Errors) prefetch(row, 2 * piece.row_stride + i * V * T::bytes);
      const vf value = careful ? finite_part(x[i]) : x[i];
      Wide term;
      if constexpr (Errors) {
        term = careful ? widen(finite_part(q[i])) - widen(value) : widen(q[i] - value);
      } else {
        term = widen(value);
        row_amax = max(row_amax, abs(value));
        col_amax[i] = max(col_amax[i], abs(value));
      }
      term = term * term;
      row_squares += term;
      col_squares[i] += term;
    }
    const double total = row_squares.sum();
    if (!(total < __builtin_inf())) return false;
    piece.row_squares[r] = total;
    if (!Errors) piece.row_amax[r] = lane_max(row_amax);
  }
  for (int c = 0; c < piece.cols; ++c) {
    piece.col_squares[c] += load<double>(reinterpret_cast<const char*>(col_squares) + c * 8);
    if (!Errors)
      piece.col_amax[c] =
          greater(piece.col_amax[c], load<float>(reinterpret_cast<const char*>(col_amax) + c * 4));
  }
  return true;
}

void sum_lines(const LinePiece& piece) {
  with_dtype(piece.dtype, [&](auto type) {
    using T = decltype(type);
    const auto add = piece.decoded ? add_lines<T, true> : add_lines<T, false>;
    if (!add(piece, false)) add(piece, true);
  });
}

}  // namespace
}  // namespace fpq
