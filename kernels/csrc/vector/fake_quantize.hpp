// Values to the values that their codes decode to, with neither codes nor scales written.
#pragma once

#include "bf16_quantize.hpp"
#include "random.hpp"
#include "scaled_tile.hpp"

namespace fpq {
namespace {

struct FakeQuantizeScratch {
  ScaledTile tile;
  vf decoded[kMaxTileVectors];
};
static_assert(sizeof(FakeQuantizeScratch) <= kScratchBytes);

__attribute__((noinline)) void round_tile(const Job& job, const Tile tile, const ScaledTile& work,
                                          Lookahead ahead, vf* decoded) {
  const Format& format = job.format;
  const Cast cast(format.element);
  const vf from_nan = cast.decode(splat(format.element.nan_code));
  for (int g = 0, i = 0; g < tile.groups; ++g) {
    for (int first = 0; first < tile.runs * tile.run; first += tile.run, ++i) {
      ahead.step();
      const vf* x = work.scaled + g * tile.pitch + first;
      vf* __restrict q = decoded + g * tile.pitch + first;
      const Scale scale = work.scales[i];
      if (format.stochastic) {
        const Noise noise = Noise::from(job, tile.row + g * V, tile.col + first);
        for (int k = 0; k < tile.run; ++k)
          q[k] = cast.round_at_random(x[k] * scale.encode, noise.at(k)) * scale.decode;
      } else {
        for (int k = 0; k < tile.run; ++k) {
          const vf size = cast.round_size(cast.saturate(abs(x[k] * scale.encode)));
          q[k] = with_sign(size, x[k]) * scale.decode;
        }
      }
      for (int k = 0; work.has_nan && k < tile.run; ++k)
        q[k] = x[k] != x[k] ? from_nan * scale.decode : q[k];
    }
    for (int k = 0; format.rht && k + 16 <= tile.cols; k += 16)
      work.undo_rotation(format, decoded + g * tile.pitch + k);
  }
}

void fake_quantize_tiles(const Job& job, Rect task, void* scratch) {
  FakeQuantizeScratch& memory = *static_cast<FakeQuantizeScratch*>(scratch);
  ScaledTile& work = memory.tile;
  work.begin();
  for_each_piece(task, tile_extent(job), along_rows(job.values), [&](Rect piece, Rect next) {
    const Tile tile(job.format, piece);
    work.read(job, tile, job.decoded.finite_only);
    work.choose_scales(job, tile);
    const Lookahead ahead(job.values, item_bytes(job.dtype), next, tile.groups * tile.runs);
    round_tile(job, tile, work, ahead, memory.decoded);
    write_values(job.decoded.plane, job.decoded.dtype, tile, memory.decoded, work.staging);
  });
}

void fake_quantize(const Job& job, Rect task, void* scratch) {
  const auto general = [&](Rect rect) { return fake_quantize_tiles(job, rect, scratch), 0.0f; };
  const auto run = [&](auto length, auto type) {
    const DecodedValues<decltype(type)> writer(job.format.element);
    run_bf16_task<length.value>(job, task, job.decoded.plane, writer, scratch, general);
  };
  const DType dtype = job.decoded.dtype;
  const bool is_fp8 = job.format.block_cols == kFp8Block;
  if (!suits_bf16_task(job) || (is_fp8 && dtype != DType::bf16)) general(task);
  else if (is_fp8) run(Length<kFp8Block>{}, BF16{});
  else if (dtype == DType::fp16) run(Length<kMxBlock>{}, FP16{});
  else if (dtype == DType::bf16) with_block_length(job, [&](auto length) { run(length, BF16{}); });
  else with_block_length(job, [&](auto length) { run(length, FP32{}); });
}

}  // namespace
}  // namespace fpq
