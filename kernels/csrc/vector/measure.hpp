// Quantizes, decodes and compares in registers: the quantized tensor is never written.
#pragma once

#include "random.hpp"
#include "scaled_tile.hpp"
#include "tally.hpp"

namespace fpq {
namespace {

class Measure {
 public:
  ErrorSums run_task(const Job& job, Rect task) {
    const Format& format = job.format;
    const bool plain = format.block_rows == 1 && format.block_cols &&
                       format.block_cols <= kMaxTerms && !format.rht && !format.stochastic &&
                       !job.blocks.error;
    ErrorSums total = no_errors();
    work_.begin();
    tally_.begin(job);
    const int groups = int(ceil_div<i64>(task.rows, V));
    for (int g = 0; g < (format.block_cols ? 0 : groups); ++g) open_[g] = no_blocks();

    unsigned tiles = 0;
    const auto drain_counts = [&] {
      tally_.drain_counts(total);
      total.nonfinite += lane_sum(work_.nonfinite);
      work_.nonfinite = vi{};
    };
    for_each_piece(task, tile_extent(job), along_rows(job.values), [&](Rect piece, Rect next) {
      const Tile tile(format, piece);
      work_.read(job, tile, true);
      work_.choose_scales(job, tile);
      const Lookahead ahead(job.values, item_bytes(job.dtype), next, tile.groups * tile.runs);
      if (plain) measure_tile<true>(job, task, tile, ahead);
      else measure_tile<false>(job, task, tile, ahead);
      if (++tiles % 1024 == 0) drain_counts();
    });

    for (int g = 0; g < (format.block_cols ? 0 : groups); ++g)
      close(job, open_[g], task.row + g * V, 0);
    drain_counts();
    tally_.finish(job, total);
    total.amax = lane_max(work_.observed);
    return total;
  }

 private:
  // Plain: each run is a block, rounded to nearest, and only totals are wanted.
  template <bool Plain>
  __attribute__((noinline)) void measure_tile(const Job& job, Rect task, const Tile tile,
                                              Lookahead ahead) {
    const Format format = job.format;
    const Cast cast(format.element);
    const float threshold = cast.overflow_threshold();
    const int groups_per_block = greater(1, format.block_rows / V);
    vf q[kMaxRun];
    for (int g = 0, i = 0; g < tile.groups; ++g) {
      const i64 row = tile.row + g * V;
      for (int b = 0; b < tile.runs; ++b, ++i) {
        ahead.step();
        const int at = g * tile.pitch + b * tile.run;
        const vf *x = work_.values + at, *y = work_.scaled + at;
        const Scale scale = work_.scales[i];
        const bool clips = any(work_.amax[i] * scale.encode >= threshold);
        if (clips) {
          vi count{};
          for (int k = 0; k < tile.run; ++k) count -= abs(y[k]) * scale.encode > threshold;
          tally_.add_overflow(count & (scale.decode > 0.0f));
        }

        RunSums sums;
        const bool fused = Plain || !(format.rht || format.stochastic || tile.run > kMaxTerms);
        if (fused && !clips) {
          sums = compare(x, q, tile.run, [&](int k) {
            return cast.round_in_range(x[k] * scale.encode) * scale.decode;
          });
        } else if (fused) {
          sums = compare(x, q, tile.run,
                         [&](int k) { return cast.round(x[k] * scale.encode) * scale.decode; });
        } else {
          if (format.stochastic) {
            const Noise noise(job, row, tile.col + b * tile.run);
            for (int k = 0; k < tile.run; ++k)
              q[k] = cast.round_at_random(y[k] * scale.encode, noise.at(k)) * scale.decode;
          } else {
            for (int k = 0; k < tile.run; ++k)
              q[k] = cast.round(y[k] * scale.encode) * scale.decode;
          }
          for (int k = 0; format.rht && k < tile.run && b * tile.run + k + 16 <= tile.cols; k += 16)
            unrotate(q + k);
          sums = compare(x, q, tile.run);
        }
        tally_.add_run(sums);

        Blocks blocks{sums.error, sums.xx,      sums.held, sums.live,
                      scale.code, scale.decode, vf{},      splat(kInf)};
        if (Plain) {
          tally_.add_blocks(blocks);
          continue;
        }
        for (int k = 0; job.blocks.error && k < tile.run; ++k) {
          blocks.amax = max(blocks.amax, abs(x[k]));
          blocks.least = min(blocks.least, x[k] == 0.0f ? splat(kInf) : abs(x[k]));
        }
        if (format.block_cols == 0) {
          open_[(row - task.row) / V].absorb(blocks);
        } else if (format.block_rows == 1) {
          close(job, blocks, row, tile.col / tile.run + b);
        } else {
          if (g % groups_per_block == 0) open_[b] = blocks;
          else open_[b].absorb(blocks);
          if ((g + 1) % groups_per_block == 0 || g + 1 == tile.groups)
            close(job, open_[b].folded(), row, tile.col / tile.run + b);
        }
      }
    }
  }

  // Counts finished blocks. Lane 0 lies in matrix row `row` and block column `block`.
  FPQ_INLINE void close(const Job& job, const Blocks& blocks, i64 row, i64 block) {
    const Format& format = job.format;
    const bool square = format.block_rows > 1;
    if (square) tally_.add_blocks(blocks, 1);
    else tally_.add_blocks(blocks);
    const BlockArrays& out = job.blocks;
    if (!out.error) return;
    const i64 width = format.block_cols ? ceil_div<i64>(job.cols, format.block_cols) : 1;
    const int lanes = square ? 1 : int(lesser<i64>(V, job.rows - row));
    for (i64 lane = 0, at = row / format.block_rows * width + block; lane < lanes;
         ++lane, at += width) {
      out.scale_inv[at] = blocks.scale[lane];
      out.scale_code[at] = std::uint8_t(blocks.code[lane]);
      out.amax[at] = square ? lane_max(blocks.amax) : blocks.amax[lane];
      out.least[at] = square ? lane_min(blocks.least) : blocks.least[lane];
      out.error[at] = blocks.error[int(lane)];
      out.signal[at] = blocks.signal[int(lane)];
    }
  }

  ScaledTile work_;
  Tally tally_;
  Blocks open_[kMaxTaskRows / V];  // unfinished: whole rows by group, or square blocks by run
};
static_assert(sizeof(Measure) <= kScratchBytes);

ErrorSums measure(const Job& job, Rect task, void* scratch) {
  return static_cast<Measure*>(scratch)->run_task(job, task);
}

}  // namespace
}  // namespace fpq
