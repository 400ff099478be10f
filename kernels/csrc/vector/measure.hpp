// Quantizes, decodes and compares in registers: the quantized tensor is never written. Or, for a
// tensor that is already quantized, decodes and compares.
#pragma once

#include "bf16_measure.hpp"
#include "decoded_tile.hpp"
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
                       !job.blocks.error && !job.block_errors.data;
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
      const Lookahead ahead(job.values, item_bytes(job.dtype), next, tile.groups * tile.runs);
      if (job.stored.present) {
        total.nonfinite_decoded += compare_tile(job, task, tile, ahead);
      } else {
        work_.choose_scales(job, tile);
        if (plain) measure_tile<true>(job, task, tile, ahead);
        else measure_tile<false>(job, task, tile, ahead);
      }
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
            const Noise noise = Noise::from(job, row, tile.col + b * tile.run);
            for (int k = 0; k < tile.run; ++k)
              q[k] = cast.round_at_random(y[k] * scale.encode, noise.at(k)) * scale.decode;
          } else {
            for (int k = 0; k < tile.run; ++k)
              q[k] = cast.round(y[k] * scale.encode) * scale.decode;
          }
          for (int k = 0; format.rht && k < tile.run && b * tile.run + k + 16 <= tile.cols; k += 16)
            work_.undo_rotation(format, q + k);
          sums = compare(x, q, tile.run);
        }
        tally_.add_run(sums);
        const Blocks blocks = blocks_of(sums, scale.code, scale.decode);
        if (Plain) tally_.add_blocks(blocks);
        else extend_blocks(job, task, tile, g, b, blocks);
      }
    }
  }

  // Returns how many decoded values are NaN or Inf. Like the input's, they are taken as zero.
  __attribute__((noinline)) i64 compare_tile(const Job& job, Rect task, const Tile tile,
                                             Lookahead ahead) {
    const float threshold = Cast(job.format.element).overflow_threshold();
    const float* factors = job.stored.column_factors;
    decoded_.read(job, tile);
    vi nonfinite{};
    for (int g = 0, i = 0; g < tile.groups; ++g) {
      for (int b = 0; b < tile.runs; ++b, ++i) {
        ahead.step();
        const int first = b * tile.run, at = g * tile.pitch + first;
        const vf *x = work_.values + at, *y = work_.scaled + at;
        vf* q = decoded_.values + at;
        for (int k = 0; k < tile.run; ++k) {
          const vi finite = abs(q[k]) < kInf;
          nonfinite -= ~finite;
          q[k] = keep(finite, q[k]);
        }
        const vf scale = abs(decoded_.scales[i]);
        const vf limit = scale > 0.0f ? scale * threshold : splat(kInf);
        if (factors || any(work_.amax[i] > limit)) {
          vi count{};
          for (int k = 0; k < lesser(tile.run, tile.cols - first); ++k)
            count -= abs(y[k]) >
                     (factors ? limit * __builtin_fabsf(factors[tile.col + first + k]) : limit);
          tally_.add_overflow(count);
        }
        RunSums sums = compare(x, q, tile.run);
        sums.held = any_nonzero(x, tile.run);  // here q can be nonzero where every x is zero
        tally_.add_run(sums);
        Blocks blocks = blocks_of(sums, decoded_.scale_codes[i], scale);
        // With no original, only codes under a zero scale show that a block held data.
        if (job.stored.alone) blocks.held |= decoded_.coded[i] & (scale == 0.0f);
        extend_blocks(job, task, tile, g, b, blocks);
      }
    }
    return lane_sum(nonfinite);
  }

  static FPQ_INLINE vi any_nonzero(const vf* x, int count) {
    vu seen{};
    for (int k = 0; k < count; ++k) seen |= bits(x[k]);
    return (seen << 1) != 0u;
  }

  static FPQ_INLINE Blocks blocks_of(const RunSums& sums, vu code, vf scale) {
    return {sums.error, sums.xx, sums.held, sums.live, code, scale, vf{}, splat(kInf)};
  }

  // Adds run `b` of group `g` to the blocks that it is part of, and closes those that it ends.
  FPQ_INLINE void extend_blocks(const Job& job, Rect task, const Tile& tile, int g, int b,
                                Blocks run) {
    const Format& format = job.format;
    const i64 row = tile.row + g * V;
    const vf* x = work_.values + g * tile.pitch + b * tile.run;
    for (int k = 0; job.blocks.error && k < tile.run; ++k) {
      run.amax = max(run.amax, abs(x[k]));
      run.least = min(run.least, x[k] == 0.0f ? splat(kInf) : abs(x[k]));
    }
    // Heights and widths are powers of two, and a division here would show.
    const i64 block = (tile.col >> __builtin_ctz(unsigned(tile.run))) + b;
    if (format.block_cols == 0) {
      open_[(row - task.row) / V].absorb(run);
    } else if (format.block_rows == 1) {
      close(job, run, row, block);
    } else {
      const int last = format.block_rows / V - 1;
      if ((g & last) == 0) open_[b] = run;
      else open_[b].absorb(run);
      if ((g & last) == last || g + 1 == tile.groups) close(job, open_[b].folded(), row, block);
    }
  }

  // Counts finished blocks. Lane 0 lies in matrix row `row` and block column `block`.
  FPQ_INLINE void close(const Job& job, const Blocks& blocks, i64 row, i64 block) {
    const Format& format = job.format;
    const bool square = format.block_rows > 1;
    if (square) tally_.add_blocks(blocks, 1);
    else tally_.add_blocks(blocks);
    const int lanes = square ? 1 : int(lesser<i64>(V, job.rows - row));
    if (const BlockErrors& errors = job.block_errors; errors.data) {
      const i64 first = row >> __builtin_ctz(unsigned(format.block_rows));
      for (int lane = 0; lane < lanes; ++lane)
        errors.data[(first + lane) * errors.row_stride + block * errors.col_stride] =
            blocks.error[lane];
    }
    const BlockArrays& out = job.blocks;
    if (!out.error) return;
    const i64 width = format.block_cols ? ceil_div<i64>(job.cols, format.block_cols) : 1;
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
  DecodedTile decoded_;
  Tally tally_;
  Blocks open_[kMaxTaskRows / V];  // unfinished: whole rows by group, or square blocks by run
};
static_assert(sizeof(Measure) <= kScratchBytes);

ErrorSums measure(const Job& job, Rect task, void* scratch) {
  const auto general = [&](Rect rect) {
    return static_cast<Measure*>(scratch)->run_task(job, rect);
  };
  if (job.blocks.error || job.dtype != DType::bf16 || job.format.rht || !has_usual_scales(job))
    return general(task);
  return with_block_length(
      job, [&](auto length) { return measure_bf16<length.value>(job, task, scratch, general); });
}

bool measure_lines(const Job& job, Rect task, const LineSums& errors, const LineSums* values,
                   ErrorSums& sums, void* scratch) {
  return with_block_length(job, [&](auto length) {
    Bf16Measure<length.value> work(job, *static_cast<ScaleHistogram*>(scratch));
    if (!work.run_lines(task, errors, values)) return false;
    sums = work.finish();
    return true;
  });
}

}  // namespace
}  // namespace fpq
