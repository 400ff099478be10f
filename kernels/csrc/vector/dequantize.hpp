// Codes and scales to values.
#pragma once

#include "hadamard.hpp"
#include "scale_io.hpp"
#include "scales.hpp"
#include "tile_io.hpp"

namespace fpq {
namespace {

class DecodedTile {
 public:
  Staging staging;
  vf values[kMaxTileVectors];

  void read(const Job& job, const Tile tile) {
    read_codes(job, tile, words_, staging);
    read_scales(job, tile, scale_codes_);
    decode_scales(job, tile);
    if (codes_per_byte(job.format) == 2) decode<4>(job, tile);
    else decode<8>(job, tile);
    if (!job.format.rht) return;
    for (int g = 0; g < tile.groups; ++g)
      for (int k = 0; k + 16 <= tile.cols; k += 16) unrotate(values + g * tile.pitch + k);
  }

 private:
  void decode_scales(const Job& job, const Tile tile) {
    const int count = tile.groups * tile.runs;
    if (job.format.rule == ScaleRule::two_level) {
      for (int g = 0, i = 0; g < tile.groups; ++g) {
        const TwoLevelScales rule(job.format, given_amax(job, tile.row + g * V));
        for (int b = 0; b < tile.runs; ++b, ++i) scales_[i] = rule.decode(scale_codes_[i]);
      }
    } else if (has_fp32_scales(job.format)) {
      for (int i = 0; i < count; ++i) scales_[i] = from_bits(scale_codes_[i]);
    } else {
      for (int i = 0; i < count; ++i)
        scales_[i] =
            scale_codes_[i] == 255u ? splat(__builtin_nanf("")) : power_of_two(scale_codes_[i]);
    }
  }

  template <int Slot>
  void decode(const Job& job, const Tile tile) {
    constexpr int per_word = 32 / Slot;
    const Cast cast(job.format.element);
    const int word_pitch = CodeShape(job, tile).pitch;
    for (int g = 0; g < tile.groups; ++g) {
      const vu* word = words_ + g * word_pitch;
      vf* __restrict out = values + g * tile.pitch;
      for (int b = 0; b < tile.runs; ++b) {
        const vf scale = scales_[g * tile.runs + b];
        for (int k = 0; k < tile.run; k += per_word, ++word)
#pragma GCC unroll 8
          for (int j = 0; j < per_word; ++j) *out++ = cast.decode(*word >> (j * Slot)) * scale;
      }
    }
  }

  vu words_[kMaxTileVectors / 2];
  vu scale_codes_[kMaxTileRuns];
  vf scales_[kMaxTileRuns];
};
static_assert(sizeof(DecodedTile) <= kScratchBytes);

void dequantize(const Job& job, Rect task, void* scratch) {
  DecodedTile& work = *static_cast<DecodedTile*>(scratch);
  for_each_piece(task, tile_extent(job), along_rows(job.values), [&](Rect piece, Rect) {
    const Tile tile(job.format, piece);
    work.read(job, tile);
    write_values(job, tile, work.values, work.staging);
  });
}

}  // namespace
}  // namespace fpq
