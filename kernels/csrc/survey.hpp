// Where in a matrix its magnitudes and its errors lie: by row, by column and by block.
#pragma once

#include <utility>
#include <vector>

#include "driver.hpp"

namespace fpq {

// Cuts a grid into cells. The first cell has lost `skip` rows and columns to an earlier window.
struct Cells {
  i64 height, width, skip_rows, skip_cols;

  i64 row_of(i64 row) const { return (row + skip_rows) / height; }
  i64 col_of(i64 col) const { return (col + skip_cols) / width; }
  // Where the cell of this row or column ends.
  i64 row_end(i64 row) const { return (row_of(row) + 1) * height - skip_rows; }
  i64 col_end(i64 col) const { return (col_of(col) + 1) * width - skip_cols; }
};

// A matrix as it lies in memory, with the items of a row side by side.
struct Rows {
  const char* data;
  i64 row_stride, rows, cols;
  DType dtype;
};

// The arrays that the channel sums fill. All start at zero.
struct ChannelArrays {
  double *row_squares, *col_squares;
  float *row_amax, *col_amax;  // for values only
  double* heat;                // for errors only: the sum over each cell, row-major
};

// Sums x^2 and finds the amax along each row and down each column.
void sum_channel_values(const Driver& driver, const Rows& x, const ChannelArrays& out);

// Sums (x - q)^2 likewise, and over each cell. `job` is x, transposed if `columnwise`.
void sum_channel_errors(const Driver& driver, const Rows& x, const Job& job, bool columnwise,
                        Cells cells, const ChannelArrays& out);

// Does the work of Driver::measure(), of sum_channel_errors() and, unless `values` is null, of
// sum_channel_values(). That takes one pass if the job is rowwise and the bf16 kernels take it.
Measured measure_channels(const Driver& driver, const Rows& x, const Job& job, bool columnwise,
                          Cells cells, const ChannelArrays& errors, const ChannelArrays* values);

// A block's squared error and its index.
using RankedBlock = std::pair<double, i64>;

// Raises each of `largest` to the largest error in its cell of a row-major grid, and returns the
// `count` worst blocks in order: of equals, the earlier. Indices run down the columns if
// `by_columns`.
std::vector<RankedBlock> rank_blocks(const double* errors, i64 rows, i64 cols, bool by_columns,
                                     Cells cells, double* largest, i64 count);

}  // namespace fpq
