// Codes and scales to values.
#pragma once

#include "decoded_tile.hpp"

namespace fpq {
namespace {

static_assert(sizeof(DecodedTile) <= kScratchBytes);

void dequantize(const Job& job, Rect task, void* scratch) {
  DecodedTile& work = *static_cast<DecodedTile*>(scratch);
  for_each_piece(task, tile_extent(job), along_rows(job.values), [&](Rect piece, Rect) {
    const Tile tile(job.format, piece);
    work.read(job, tile);
    write_values(job.values, job.dtype, tile, work.values, work.staging);
  });
}

}  // namespace
}  // namespace fpq
