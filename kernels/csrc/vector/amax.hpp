// The pass that finds a tensor's or each row's amax, ahead of formats that scale by it.
#pragma once

#include "bf16_sources.hpp"
#include "scaled_tile.hpp"

namespace fpq {
namespace {

// Works on the stored bits, whose magnitudes order as integers.
template <class T, class Vector, class Item>
float dense_amax_of(const char* data, i64 count) {
  constexpr Item size_bits = Item(~0u >> (33 - 8 * sizeof(Item)));
  // Four streams keep more of the memory system busy than one.
  const i64 bytes = count * T::bytes, quarter = bytes / 256 * 64;
  Vector tops[4] = {};
  for (i64 at = 0; at < quarter; at += sizeof(Vector))
    for (int j = 0; j < 4; ++j)
      tops[j] = max(tops[j], load<Vector>(data + at + j * quarter) & size_bits);
  int top = lane_max(max(max(tops[0], tops[1]), max(tops[2], tops[3])));
  for (i64 at = 4 * quarter; at < bytes; at += T::bytes)
    top = greater(top, load<Item>(data + at) & size_bits);
  return T::low(splat(u32(top)))[0];
}

float dense_amax(const char* data, i64 count, DType dtype) {
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (T::bytes == 2) return dense_amax_of<T, vs, std::int16_t>(data, count);
    else return dense_amax_of<T, vi, std::int32_t>(data, count);
  });
}

// `per_row`, unless null, starts at zero and has an entry for each row of the job.
float tiled_amax(const Job& job, Rect task, bool finite_only, float* per_row, void* scratch) {
  ScaledTile& work = *static_cast<ScaledTile*>(scratch);
  work.begin();
  vf all{};
  for_each_piece(task, tile_extent(job), along_rows(job.values), [&](Rect piece, Rect next) {
    const Tile tile(job.format, piece);
    Lookahead(job.values, item_bytes(job.dtype), next, 1).step();
    work.read(job, tile, finite_only);
    for (int g = 0; g < tile.groups; ++g) {
      vf top{};
      for (int b = 0; b < tile.runs; ++b) top = max(top, work.amax[g * tile.runs + b]);
      all = max(all, top);
      if (!per_row) continue;
      float* rows = per_row + tile.row + g * V;
      if (tile.rows_in(g) == V) store(rows, max(top, load<vf>(rows)));
      else
        for (int r = 0; r < tile.rows_in(g); ++r) rows[r] = greater(rows[r], top[r]);
    }
  });
  return lane_max(all);
}

float amax(const Job& job, Rect task, bool finite_only, float* per_row, void* scratch) {
  const auto general = [&](Rect rect) {
    return tiled_amax(job, rect, finite_only, per_row, scratch);
  };
  if (!job.format.rht || job.dtype != DType::bf16 || job.values.row_stride != 2)
    return general(task);
  const AlignedPart part(task);
  const float top = rotated_amax(job, part.whole);
  if (top > kModerate) return general(task);
  return greater(top, greater(general(part.edges[0]), general(part.edges[1])));
}

}  // namespace
}  // namespace fpq
