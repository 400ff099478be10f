// Values to codes and scales.
#pragma once

#include "bf16_quantize.hpp"
#include "random.hpp"
#include "scaled_tile.hpp"

namespace fpq {
namespace {

// Where codes lie across the input's grain, a tile would write a few bytes to each of many cache
// lines. Codes are then gathered for a larger *patch* and written together.
constexpr Extent kCrossPatch{512, 256};
constexpr int kPatchItems = kCrossPatch.rows * (kCrossPatch.cols + 32);

struct QuantizeScratch {
  ScaledTile tile;
  vu words[kPatchItems / 4 / V];
  vu scale_codes[kPatchItems / 16 / V];
};
static_assert(sizeof(QuantizeScratch) <= kScratchBytes);

// Packs the codes of a run. Slot is the bits that one takes in a word; round(k) is element k,
// scaled and below the overflow threshold.
template <int Slot, class Round>
FPQ_INLINE void pack_run(const Cast& cast, int spare_bits, int count, vu* __restrict out,
                         Round round) {
  constexpr int per_word = 32 / Slot;
  const u32 biases = cast.bias_code() * (0xffffffffu / ((1u << Slot) - 1));
  for (int k = 0; k < count; k += per_word) {
    vu sizes{}, signs{};
#pragma GCC unroll 8
    for (int j = 0; j < per_word; ++j) {
      const vf y = round(k + j);
      sizes += cast.biased_code(abs(y)) << (j * Slot);
      signs = signs >> Slot | (bits(y) & kSign);
    }
    *out++ = (sizes - biases) | signs >> spare_bits;
  }
}

// Overwrites the codes of NaNs, which are rare enough to be done afterwards.
template <int Slot>
void mark_nans(const Element& element, const vf* x, int count, vu* out) {
  constexpr int per_word = 32 / Slot;
  for (int k = 0; k < count; ++k) {
    const int shift = k % per_word * Slot;
    vu& word = out[k / per_word];
    word =
        x[k] != x[k] ? (word & ~(((1u << Slot) - 1) << shift)) | element.nan_code << shift : word;
  }
}

template <int Slot>
__attribute__((noinline)) void encode_tile(const Job& job, const Tile tile, const ScaledTile& work,
                                           Lookahead input, Lookahead output, vu* words,
                                           int word_pitch) {
  const Cast cast(job.format.element);
  const float threshold = cast.overflow_threshold();
  const bool stochastic = job.format.stochastic;
  const int spare_bits = Slot - job.format.element.bits;
  for (int g = 0, i = 0; g < tile.groups; ++g) {
    for (int k = 0; k < tile.runs * tile.run; k += tile.run, ++i) {
      input.step();
      output.step();
      const vf* x = work.scaled + g * tile.pitch + k;
      vu* out = words + g * word_pitch + k / (32 / Slot);
      const vf encode = work.scales[i].encode;
      const auto pack = [&](auto round) { pack_run<Slot>(cast, spare_bits, tile.run, out, round); };
      if (stochastic) {
        const Noise noise = Noise::from(job, tile.row + g * V, tile.col + k);
        pack([&](int j) { return cast.round_at_random(x[j] * encode, noise.at(j)); });
      } else if (work.has_nan || any(work.amax[i] * encode >= threshold)) {
        pack([&](int j) { return with_sign(cast.saturate(abs(x[j] * encode)), x[j]); });
      } else {
        pack([&](int j) { return x[j] * encode; });
      }
      if (work.has_nan) mark_nans<Slot>(job.format.element, x, tile.run, out);
    }
  }
}

float quantize_tiles(const Job& job, Rect task, void* scratch) {
  QuantizeScratch& memory = *static_cast<QuantizeScratch*>(scratch);
  ScaledTile& work = memory.tile;
  vu *words = memory.words, *scale_codes = memory.scale_codes;
  const bool along = along_rows(job.values);
  const Extent tile_size = tile_extent(job);
  const bool crosswise = along != along_rows(job.codes);
  const Extent patch_size = crosswise ? kCrossPatch : tile_size;
  work.begin();
  for_each_piece(task, patch_size, along, [&](Rect patch_rect, Rect next_patch) {
    const Tile patch(job.format, patch_rect);
    const int word_pitch = CodeShape(job, patch).pitch;
    next_patch.rows = lesser<i64>(next_patch.rows, tile_size.rows);
    next_patch.cols = lesser<i64>(next_patch.cols, tile_size.cols);
    for_each_piece(patch_rect, tile_size, along, [&](Rect piece, Rect next) {
      const Tile tile(job.format, piece);
      work.read(job, tile, false);
      work.choose_scales(job, tile);

      const int group = int(tile.row - patch.row) / V, col = int(tile.col - patch.col);
      const int steps = tile.groups * tile.runs;
      const Lookahead input(job.values, item_bytes(job.dtype),
                            next.rows > 0 && next.cols > 0 ? next : next_patch, steps);
      const int packing = codes_per_byte(job.format);
      const Rect written{piece.row, piece.col / packing, crosswise ? 0 : piece.rows,
                         piece.cols / packing};
      const Lookahead output(job.codes, 1, written, steps);
      (packing == 2 ? encode_tile<4>
                    : encode_tile<8>)(job, tile, work, input, output,
                                      words + group * word_pitch + col / (4 * packing), word_pitch);
      vu* codes = scale_codes + group * patch.runs + col / tile.run;
      for (int g = 0; g < tile.groups; ++g)
        for (int b = 0; b < tile.runs; ++b)
          codes[g * patch.runs + b] = work.scales[g * tile.runs + b].code;
    });
    write_codes(job, patch, words, work.staging);
    write_scales(job, patch, scale_codes);
  });
  return lane_max(job.format.rht ? work.observed_rotated : work.observed);
}

float quantize(const Job& job, Rect task, void* scratch) {
  const auto general = [&](Rect rect) { return quantize_tiles(job, rect, scratch); };
  if (!suits_bf16_task(job)) return general(task);
  const Element& element = job.format.element;
  const auto run = [&](auto length, auto writer) {
    return run_bf16_task<length.value>(job, task, job.codes, writer, scratch, general);
  };
  if (job.format.block_cols == kFp8Block) return run(Length<kFp8Block>{}, ByteCodes(element));
  if (element.bits > 4) return run(Length<kMxBlock>{}, ByteCodes(element));
  return with_block_length(job, [&](auto length) { return run(length, NibbleCodes(element)); });
}

}  // namespace
}  // namespace fpq
