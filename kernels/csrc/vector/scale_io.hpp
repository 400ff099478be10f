// Reads and writes the scales of a tile, in any scale layout.
#pragma once

#include "tile.hpp"
#include "transpose.hpp"

namespace fpq {
namespace {

constexpr bool has_fp32_scales(const Format& f) {
  return f.rule == ScaleRule::fp32 || f.rule == ScaleRule::fp32_pow2;
}

// A swizzled layout is made of 512-byte pieces of 128 rows by 4 scales.
FPQ_INLINE i64 row_offset(const ScalePlane& p, i64 row) {
  if (p.swizzled) return (row >> 7) * p.row_stride + (row & 31) * 16 + (row >> 5 & 3) * 4;
  return (row >> p.row_shift) * p.row_stride;
}

FPQ_INLINE i64 col_offset(const ScalePlane& p, i64 block) {
  return p.swizzled ? (block >> 2) * 512 + (block & 3) : block * p.col_stride;
}

// Both functions hold the codes of a tile as codes[group * tile.runs + run].
inline void read_scales(const Job& job, const Tile tile, vu* codes) {
  const ScalePlane plane = job.scales;
  const bool fp32 = has_fp32_scales(job.format);
  const i64 first = tile.col / tile.run;
  std::memset(codes, 0, sizeof(vu) * std::size_t(tile.groups * tile.runs));
  for (int r = 0; r < tile.rows; ++r) {
    const char* row = plane.data + row_offset(plane, tile.row + r);
    vu* group = codes + r / V * tile.runs;
    for (int b = 0; b < tile.runs; ++b) {
      const char* at = row + (job.format.block_cols ? col_offset(plane, first + b) : 0);
      group[b][r % V] = fp32 ? load<u32>(at) : load<std::uint8_t>(at);
    }
  }
}

inline void write_fp32_scales(const Job& job, const Tile tile, const vu* codes) {
  const ScalePlane plane = job.scales;
  const int blocks = job.format.block_cols ? tile.runs : tile.col == 0;
  for (int r = 0; r < tile.rows; ++r) {
    if ((tile.row + r) & ((i64{1} << plane.row_shift) - 1)) continue;
    char* row = plane.data + row_offset(plane, tile.row + r);
    for (int b = 0; b < blocks; ++b)
      store<u32>(row + col_offset(plane, tile.col / tile.run + b),
                 codes[r / V * tile.runs + b][r % V]);
  }
}

inline void write_scales(const Job& job, const Tile tile, const vu* codes) {
  if (has_fp32_scales(job.format)) return write_fp32_scales(job, tile, codes);
  const ScalePlane plane = job.scales;
  const i64 first = tile.col / tile.run;
  const bool by_fours = first % 4 == 0 && (plane.swizzled || plane.col_stride == 1);
  for (int g = 0; g < tile.groups; ++g, codes += tile.runs) {
    // The rows of a group never straddle a multiple of 32, so they are evenly spaced.
    char* group = plane.data + row_offset(plane, tile.row + g * V);
    const i64 stride = plane.swizzled ? 16 : plane.row_stride;
    const int rows = tile.rows_in(g);
    int b = 0;
    for (; by_fours && b + 4 <= tile.runs; b += 4) {
      const vu word = codes[b] | codes[b + 1] << 8 | codes[b + 2] << 16 | codes[b + 3] << 24;
      char* at = group + col_offset(plane, first + b);
      for (int lane = 0; lane < rows; ++lane) store<u32>(at + lane * stride, word[lane]);
    }
    for (; b < tile.runs; ++b) {
      char* at = group + col_offset(plane, first + b);
      if (stride == 1 && rows == V) store_items<1>(at, codes[b]);
      else
        for (int lane = 0; lane < rows; ++lane) at[lane * stride] = char(codes[b][lane]);
    }
  }
}

// Writes fp32 scales that are held row after row. `blocks` counts blocks across.
inline void write_fp32_scale_rows(const ScalePlane plane, Rect blocks, const std::uint8_t* bytes) {
  for (i64 r = blocks.row; r < blocks.row + blocks.rows; ++r)
    for (i64 b = blocks.col; b < blocks.col + blocks.cols; ++b, bytes += 4)
      store(plane.data + row_offset(plane, r) + col_offset(plane, b), load<u32>(bytes));
}

// The same for one-byte scales. `blocks` starts at a multiple of 4.
inline void write_scale_rows(const ScalePlane plane, Rect blocks, const std::uint8_t* bytes) {
  const bool dense_rows = !plane.swizzled && plane.col_stride == 1;
  if (dense_rows && plane.row_stride == blocks.cols) blocks.cols *= blocks.rows, blocks.rows = 1;
  for (i64 r = 0; r < blocks.rows; ++r, bytes += blocks.cols) {
    char* row = plane.data + row_offset(plane, blocks.row + r) + col_offset(plane, blocks.col);
    if (dense_rows) {
      std::memcpy(row, bytes, std::size_t(blocks.cols));
      continue;
    }
    i64 b = 0;
    for (; plane.swizzled && b + 4 <= blocks.cols; b += 4)
      store(row + col_offset(plane, b), load<u32>(bytes + b));
    for (; b < blocks.cols; ++b) row[col_offset(plane, b)] = char(bytes[b]);
  }
}

}  // namespace
}  // namespace fpq
