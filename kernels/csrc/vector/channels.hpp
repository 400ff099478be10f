// Sums along the rows and down the columns of a piece of a matrix. They are in fp64, so that a
// faint row beside a large one keeps its figures. NaN and Inf are taken as zero.
#pragma once

#include "dtypes.hpp"
#include "transpose.hpp"

namespace fpq {
namespace {

// Rows that are summed together, so that a column's total is read and written once for them all.
constexpr int kRowsAtOnce = 4;

// Adds up the squares of x, or of x - q if `Errors`, in the first `rows` rows and `vectors` vectors
// of the piece. At a NaN or Inf it returns false, and has changed no column's figures.
template <class T, bool Errors>
bool add_vectors(const LinePiece& piece, int rows, int vectors) {
  Wide col_squares[kLinePieceCols / V];
  vf col_amax[kLinePieceCols / V];
  for (int i = 0; i < vectors; ++i) {
    col_squares[i] = load<Wide>(piece.col_squares + i * V);
    if (!Errors) col_amax[i] = load<vf>(piece.col_amax + i * V);
  }
  const i64 stride = piece.row_stride;
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    vd row_squares[kRowsAtOnce] = {};
    vf row_amax[kRowsAtOnce] = {};
    const char* values = piece.values + first * stride;
    const float* decoded = Errors ? piece.decoded + first * kDecodedPitch : nullptr;
    for (int i = 0; i < vectors; ++i, values += V * T::bytes) {
      Wide squares = col_squares[i];
      vf amax = Errors ? vf{} : col_amax[i];
#pragma GCC unroll 4
      for (int r = 0; r < kRowsAtOnce; ++r) {
        vf term = T::low(load_items<T::bytes>(values + r * stride));
        if constexpr (Errors) {
          term -= load<vf>(decoded + r * kDecodedPitch + i * V);
        } else {
          prefetch(values, (r + 2 * kRowsAtOnce) * stride);
          row_amax[r] = max_size(row_amax[r], term);
          amax = max_size(amax, term);
        }
        const Wide exact = widen(term), square = exact * exact;
        row_squares[r] += square.low + square.high;
        squares += square;
      }
      col_squares[i] = squares;
      if (!Errors) col_amax[i] = amax;
    }
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const double total = lane_total(row_squares[r]);
      if (!(total < __builtin_inf())) return false;
      piece.row_squares[first + r] = total;
      if (!Errors) piece.row_amax[first + r] = lane_max(row_amax[r]);
    }
  }
  for (int i = 0; i < vectors; ++i) {
    store(piece.col_squares + i * V, col_squares[i]);
    if (!Errors) store(piece.col_amax + i * V, col_amax[i]);
  }
  return true;
}

// Does the same for row `r` from column `first` on, with any values and any length.
template <class T>
void add_with_care(const LinePiece& piece, int r, int first) {
  const auto finite_part = [](vf x) { return keep(abs(x) < kInf, x); };
  double row_squares = first ? piece.row_squares[r] : 0;
  float row_amax = first && !piece.decoded ? piece.row_amax[r] : 0;
  for (int col = first; col < piece.cols; col += V) {
    const int count = lesser(V, piece.cols - col);
    const char* from = piece.values + r * piece.row_stride + col * T::bytes;
    char padded[V * T::bytes] = {};
    if (count < V) from = static_cast<char*>(std::memcpy(padded, from, count * sizeof padded / V));
    const vf x = finite_part(T::low(load_items<T::bytes>(from)));
    // A row of decoded values is followed by spare room, so a whole vector can be read.
    const vf q = piece.decoded ? load<vf>(piece.decoded + r * kDecodedPitch + col) : vf{};
    const Wide term = widen(x) - widen(finite_part(q)), square = term * term;
    for (int lane = 0; lane < count; ++lane) {
      row_squares += square[lane];
      piece.col_squares[col + lane] += square[lane];
      if (piece.decoded) continue;
      const float size = __builtin_fabsf(x[lane]);
      row_amax = greater(row_amax, size);
      piece.col_amax[col + lane] = greater(piece.col_amax[col + lane], size);
    }
  }
  piece.row_squares[r] = row_squares;
  if (!piece.decoded) piece.row_amax[r] = row_amax;
}

void sum_lines(const LinePiece& piece) {
  with_dtype(piece.dtype, [&](auto type) {
    using T = decltype(type);
    const int rows = piece.rows / kRowsAtOnce * kRowsAtOnce, vectors = piece.cols / V;
    const auto add = piece.decoded ? add_vectors<T, true> : add_vectors<T, false>;
    const int done = add(piece, rows, vectors) ? vectors * V : 0;
    for (int r = done == piece.cols ? rows : 0; r < piece.rows; ++r)
      add_with_care<T>(piece, r, r < rows ? done : 0);
  });
}

}  // namespace
}  // namespace fpq
