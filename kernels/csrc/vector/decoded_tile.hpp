// Reads a tile of codes and scales, and decodes it.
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
  // These three are at [group * tile.runs + run].
  vu scale_codes[kMaxTileRuns];
  vf scales[kMaxTileRuns];
  vi coded[kMaxTileRuns];  // some code of the run is not a zero

  void read(const Job& job, const Tile tile) {
    if (job.stored.plain) {
      read_values(job.codes, job.stored.plain_dtype, tile, values, staging);
      for (int i = 0; i < tile.groups * tile.runs; ++i)
        scale_codes[i] = vu{}, scales[i] = vf{}, coded[i] = vi{};
      return;
    }
    read_codes(job, tile, words_, staging);
    read_scales(job, tile, scale_codes);
    decode_scales(job, tile);
    if (codes_per_byte(job.format) == 2) decode<4>(job, tile);
    else decode<8>(job, tile);
    const float* factors = job.stored.column_factors;
    for (int g = 0; g < tile.groups; ++g) {
      vf* group = values + g * tile.pitch;
      // Spare codes and non-finite scales must not give values to what lies past the edge.
      for (int k = tile.cols; k < tile.width; ++k) group[k] = vf{};
      for (int k = 0; tile.rows_in(g) < V && k < tile.cols; ++k)
        group[k] = keep(lane_index() < tile.rows_in(g), group[k]);
      for (int k = 0; job.format.rht && k + 16 <= tile.cols; k += 16)
        unrotate(job.format.hadamard_signs, group + k);
      for (int k = 0; factors && k < tile.cols; ++k) group[k] *= factors[tile.col + k];
    }
  }

 private:
  void decode_scales(const Job& job, const Tile tile) {
    const int count = tile.groups * tile.runs;
    if (job.format.rule == ScaleRule::two_level) {
      for (int g = 0, i = 0; g < tile.groups; ++g) {
        const TwoLevelScales rule(job.format, given_amax(job, tile.row + g * V));
        for (int b = 0; b < tile.runs; ++b, ++i) scales[i] = rule.decode(scale_codes[i]);
      }
    } else if (job.format.rule == ScaleRule::table) {
      for (int i = 0; i < count; ++i)
        for (int lane = 0; lane < V; ++lane)
          scales[i][lane] = job.stored.scale_table[scale_codes[i][lane]];
    } else if (has_fp32_scales(job.format)) {
      for (int i = 0; i < count; ++i) scales[i] = from_bits(scale_codes[i]);
    } else {
      for (int i = 0; i < count; ++i)
        scales[i] =
            scale_codes[i] == 255u ? splat(__builtin_nanf("")) : power_of_two(scale_codes[i]);
    }
  }

  template <int Slot>
  void decode(const Job& job, const Tile tile) {
    constexpr int per_word = 32 / Slot;
    const Cast cast(job.format.element);
    const u32 size_bits =
        ((1u << (job.format.element.bits - 1)) - 1) * (0xffffffffu / ((1u << Slot) - 1));
    const int word_pitch = CodeShape(job, tile).pitch;
    for (int g = 0; g < tile.groups; ++g) {
      const vu* word = words_ + g * word_pitch;
      vf* __restrict out = values + g * tile.pitch;
      for (int b = 0; b < tile.runs; ++b) {
        const vf scale = scales[g * tile.runs + b];
        vu seen{};
        for (int k = 0; k < tile.run; k += per_word, ++word) {
          seen |= *word;
#pragma GCC unroll 8
          for (int j = 0; j < per_word; ++j) *out++ = cast.decode(*word >> (j * Slot)) * scale;
        }
        coded[g * tile.runs + b] = (seen & size_bits) != 0u;
      }
    }
  }

  vu words_[kMaxTileVectors / 2];
};

}  // namespace
}  // namespace fpq
