// The unit of work: a piece of the matrix, widened to fp32, small enough for the L1 cache.
//
// A tile is held with one matrix row per lane. V rows make a *group*, and a group's share of a
// block is a *run* of consecutive vectors. Every per-block step (amax, scale, sums, the Hadamard
// transform) is then plain lane-by-lane arithmetic, the same for both orientations.
#pragma once

#include "simd.hpp"

namespace fpq {
namespace {

constexpr int kMaxRun = 128;
constexpr int kMaxTileCols = 512;
constexpr int kMaxTileVectors = 128 * 160 / V;
constexpr int kMaxTileRuns = kMaxTileVectors / 16;

struct Extent {
  int rows, cols;
};

constexpr int run_length(const Format& format) {
  return format.block_cols ? format.block_cols : 32;
}

inline Extent tile_extent(const Job& job) {
  const int rows = greater(V, job.format.block_rows), cols = greater(32, run_length(job.format));
  if (along_rows(job.values)) {
    // A narrow matrix makes up the tile with more rows.
    const int wide = greater(cols, 256 * 8 / rows);
    const int narrow = int(lesser<i64>(wide, round_up<i64>(greater<i64>(job.cols, 1), cols)));
    return {wide / narrow * rows, narrow};
  }
  return {128, cols};
}

// Past `rows` and `cols`, up to whole groups and runs, a tile holds zeros.
struct Tile {
  i64 row, col;
  int rows, cols;
  int groups, run, runs;
  int width;  // vectors in a group
  int pitch;  // vectors from one group to the next; uneven, to spread groups over cache sets

  Tile(const Format& format, Rect r)
      : row(r.row),
        col(r.col),
        rows(int(r.rows)),
        cols(int(r.cols)),
        groups(ceil_div(rows, V)),
        run(run_length(format)),
        runs(ceil_div(cols, run)),
        width(round_up(runs * run, 32)),
        pitch(width + 2) {}

  int rows_in(int group) const { return lesser(V, rows - group * V); }
  char* corner(const Plane& p) const { return p.data + row * p.row_stride + col * p.col_stride; }
};

// Calls visit(piece, next) for the pieces of `whole`, in memory order. `next` may be empty.
template <class Visit>
FPQ_INLINE void for_each_piece(Rect whole, Extent step, bool along, Visit visit) {
  const i64 row_end = whole.row + whole.rows, col_end = whole.col + whole.cols;
  const auto piece_at = [&](i64 row, i64 col) {
    return Rect{row, col, lesser<i64>(step.rows, row_end - row),
                lesser<i64>(step.cols, col_end - col)};
  };
  for (Rect piece = piece_at(whole.row, whole.col); piece.rows > 0 && piece.cols > 0;) {
    i64 row = piece.row, col = piece.col;
    if (along && (col += step.cols) >= col_end) col = whole.col, row += step.rows;
    if (!along && (row += step.rows) >= row_end) row = whole.row, col += step.cols;
    const Rect next = piece_at(row, col);
    visit(piece, next);
    piece = next;
  }
}

// Fetches the next tile a few cache lines at a time, while this one is being worked on. A tile
// spans more rows of memory than the hardware prefetcher follows.
class Lookahead {
 public:
  Lookahead(const Plane& plane, int item, Rect next, int steps) {
    const bool along = along_rows(plane);
    if (next.rows <= 0 || next.cols <= 0 || (along ? plane.col_stride : plane.row_stride) != item)
      return;
    first_ = plane.data + next.row * plane.row_stride + next.col * plane.col_stride;
    stride_ = along ? plane.row_stride : plane.col_stride;
    lines_ = int(along ? next.rows : next.cols);
    bytes_ = int(along ? next.cols : next.rows) * item;
    per_step_ = ceil_div(ceil_div(lines_, 4) * ceil_div(bytes_, 64), steps);
  }

  // Each fetch takes the same 64 bytes of four lines. A prefetch past the data does no harm.
  FPQ_INLINE void step() {
    for (int i = 0; i < per_step_ && offset_ < bytes_; ++i) {
      for (int j = 0; j < 4; ++j) prefetch(first_, (line_ + j) * stride_ + offset_);
      if ((line_ += 4) >= lines_) line_ = 0, offset_ += 64;
    }
  }

 private:
  const char* first_ = nullptr;
  i64 stride_ = 0;
  int lines_ = 0, bytes_ = 0, per_step_ = 0, line_ = 0, offset_ = 0;
};

}  // namespace
}  // namespace fpq
