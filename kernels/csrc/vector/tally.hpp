// Adds runs up into blocks, and blocks into a task's totals.
#pragma once

#include "../merge.hpp"
#include "compare.hpp"
#include "scales.hpp"

namespace fpq {
namespace {

// One block in each lane.
struct Blocks {
  Wide error, signal;
  vi held, live;
  vu code;
  vf scale;
  vf amax, least;  // kept only for BlockArrays

  FPQ_INLINE void absorb(const Blocks& run) {
    error += run.error;
    signal += run.signal;
    held |= run.held;
    live |= run.live;
    code = run.code;
    scale = run.scale;
    amax = max(amax, run.amax);
    least = min(least, run.least);
  }

  // Lanes that are rows of one square block become that block, in lane 0.
  FPQ_INLINE Blocks folded() const {
    const vi first = lane_index() == 0;
    Blocks one{Wide{}, Wide{}, any(held) ? first : vi{}, any(live) ? first : vi{}, code, scale,
               amax,   least};
    one.error.low[0] = error.sum();
    one.signal.low[0] = signal.sum();
    return one;
  }
};

FPQ_INLINE Blocks no_blocks() {
  Blocks none{};
  none.least = splat(kInf);
  return none;
}

// Good to about 1e-7, subnormals included.
FPQ_INLINE Wide log2(vf x) {
  const vi tiny = x < 0x1p-100f;
  const vu raised = bits(tiny ? x * 0x1p64f : x);
  const vi exponent = vi(raised - bits(0.70710678f)) >> 23;
  const vf m = from_bits(raised - (vu(exponent) << 23));
  // log2(m) = 2 atanh(t) / ln 2, and |t| < 0.172.
  const vf t = (m - 1.0f) / (m + 1.0f), u = t * t;
  const vf series = (((u * (1.0f / 9) + 1.0f / 7) * u + 1.0f / 5) * u + 1.0f / 3) * u + 1.0f;
  Wide result = widen(to_float(exponent - (tiny & 64)));
  return result += widen(t * series * 2.88539008f);
}

// Counts a task's blocks by scale.
class ScaleHistogram {
 public:
  void begin(int bins) {
    bins_ = bins;
    for (auto& copy : counts_) std::memset(copy, 0, sizeof(u32) * std::size_t(bins + 1));
  }

  // Blocks that decode to zeros land in a spare bin.
  FPQ_INLINE vu bins_of(vu bin, vi live) const { return live ? bin : splat(u32(bins_)); }

  // Copies of the counts keep equal bins from queueing.
  FPQ_INLINE void add(const u32* bins, int count) {
    for (int i = 0; i < count; ++i) ++counts_[i % kCopies][bins[i]];
  }

  // Adds the counts to the job's, which every thread shares.
  void finish(u64* shared) const {
    for (int first = 0; first < bins_; first += V) {
      vi counts{};
      for (const auto& copy : counts_) counts += load<vi>(copy + first);
      if (!any(counts != 0)) continue;
      for (int lane = 0; lane < V; ++lane)
        if (counts[lane])
          __atomic_fetch_add(shared + first + lane, u64(counts[lane]), __ATOMIC_RELAXED);
    }
  }

 private:
  static constexpr int kCopies = 4;

  int bins_;
  u32 counts_[kCopies][kHistogramBins + 16];
};

class Tally {
 public:
  void begin(const Job& job) {
    sums_ = Sums{};
    sums_.scale_min = splat(kInf);
    free_scales_ = has_free_scales(job);
    histogram_.begin(free_scales_ ? kHistogramBins : 256);
  }

  FPQ_INLINE void add_run(const RunSums& run) {
    sums_.xx += run.xx;
    sums_.xq += run.xq;
    sums_.qq += run.qq;
    sums_.error += run.error;
    sums_.max_error = max(sums_.max_error, run.max_error);
    sums_.underflow += run.underflow;
  }

  FPQ_INLINE void add_overflow(vi count) { sums_.overflow += count; }

  FPQ_INLINE void add_blocks(const Blocks& blocks, int lanes = V) {
    sums_.block_ratio += blocks.error / or_infinity(blocks.signal);
    sums_.held -= blocks.held;
    sums_.flushed -= blocks.held & ~blocks.live;
    vu bin = blocks.code;
    if (free_scales_) {
      const vf scale = keep(blocks.live, blocks.scale);
      const Wide exact = widen(scale), log = log2(scale > 0.0f ? scale : splat(1.0f));
      sums_.scale_sum += exact;
      sums_.scale_squares += exact * exact;
      sums_.log_sum += log;
      sums_.log_squares += log * log;
      sums_.scale_min = min(sums_.scale_min, blocks.live ? scale : splat(kInf));
      sums_.scale_max = max(sums_.scale_max, scale);
      bin = (bits(scale) & ~kSign) >> kHistogramShift;
    }
    u32 bins[V];
    store(bins, histogram_.bins_of(bin, blocks.live));
    histogram_.add(bins, lanes);
  }

  // Moves the 32-bit lane counts into `total` before they can overflow.
  void drain_counts(ErrorSums& total) {
    total.underflow += lane_sum(sums_.underflow);
    total.overflow += lane_sum(sums_.overflow);
    sums_.underflow = sums_.overflow = vi{};
  }

  void finish(const Job& job, ErrorSums& total) {
    drain_counts(total);
    total.xx = sums_.xx.sum();
    total.xq = sums_.xq.sum();
    total.qq = sums_.qq.sum();
    total.error = sums_.error.sum();
    total.block_ratio = sums_.block_ratio.sum();
    total.max_error = lane_max(sums_.max_error);
    total.scale_sum = sums_.scale_sum.sum();
    total.scale_squares = sums_.scale_squares.sum();
    total.log_sum = sums_.log_sum.sum();
    total.log_squares = sums_.log_squares.sum();
    total.scale_min = lane_min(sums_.scale_min);
    total.scale_max = lane_max(sums_.scale_max);
    total.held_blocks = lane_sum(sums_.held);
    total.flushed_blocks = lane_sum(sums_.flushed);
    histogram_.finish(job.histogram);
  }

 private:
  struct Sums {
    Wide xx, xq, qq, error, block_ratio, scale_sum, scale_squares, log_sum, log_squares;
    vf max_error, scale_min, scale_max;
    vi underflow, overflow, held, flushed;
  } sums_;
  bool free_scales_;
  ScaleHistogram histogram_;
};

}  // namespace
}  // namespace fpq
