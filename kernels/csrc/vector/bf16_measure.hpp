// The bf16 kernel of `measure`. It takes V blocks at a time, one in each lane, as N / 2 vectors of
// words. Signs are dropped at once, since a decoded value has the sign of its original.
#pragma once

#include "bf16_lines.hpp"
#include "random.hpp"
#include "tally.hpp"

namespace fpq {
namespace {

template <int N>
class Bf16Measure {
 public:
  Bf16Measure(const Job& job, ScaleHistogram& histogram)
      : job_(job), cast_(job.format.element), rule_(scale_rule<N>(job)), histogram_(histogram) {
    histogram.begin(256);
  }

  // For blocks that lie along memory. Returns false if the general kernel must do the task.
  __attribute__((noinline)) bool run_along(Rect task) {
    const Plane in = job_.values;
    const BlockErrors errors = job_.block_errors;
    const Spans spans(job_, task, !errors.data || errors.row_stride == task.cols / N);
    const i64 ahead_bytes = spans.ahead(in, 16);
    for (i64 row = task.row; row < task.row + task.rows; row += spans.rows) {
      const char* span = in.data + row * in.row_stride + task.col * 2;
      for (i64 first = 0; first < spans.items; first += kBatchItems) {
        const int items = int(lesser<i64>(kBatchItems, spans.items - first));
        read_along(span + first * 2, items, groups_);
        for (int g = 0; job_.format.stochastic && g * V * N < items; ++g)
          groups_[g].noise = Noise::from(job_, row, task.col + first + g * V * N, 0, N);
        StripAhead ahead(span + first * 2, 0, items * 2, ahead_bytes);
        if (!add_groups(ceil_div(items, V * N), ahead)) return false;
        if (errors.data)
          std::memcpy(errors.data + row * errors.row_stride + (task.col + first) / N, errors_,
                      std::size_t(ceil_div(items, N)) * sizeof(double));
      }
    }
    return true;
  }

  // For square blocks of a plane whose rows lie along memory. Each row of V blocks is a group.
  __attribute__((noinline)) bool run_squares(Plane in, Rect task) {
    for (i64 row = task.row; row < task.row + task.rows; row += N) {
      const int rows = int(lesser<i64>(N, task.row + task.rows - row));
      const char* strip = in.data + row * in.row_stride + task.col * 2;
      for (i64 first = 0; first < task.cols; first += V * N) {
        const int items = int(lesser<i64>(V * N, task.cols - first));
        for (int r = 0; r < rows; ++r)
          read_along(strip + r * in.row_stride + first * 2, items, groups_ + r);
        Group& lead = groups_[0];
        if (!choose_scales(&lead, rows)) return false;
        Energies whole{};
        for (int r = 0; r < rows; ++r) {
          for (int at = 0; at < V * N * 2; at += 64)
            prefetch(strip + r * in.row_stride, (first + 2 * V * N) * 2 + at);
          const vs* sizes = groups_[r].sizes;
          const Energies part = lead.plain ? add_errors<true, false>(lead, sizes, errors_[0])
                                           : add_errors<false, false>(lead, sizes, errors_[0]);
          if (any(part.vanished)) return false;
          whole.signal += part.signal, whole.error += part.error;
        }
        close(lead, whole);
      }
    }
    return true;
  }

  // As run_along(), for Kernels::measure_lines. A batch is as many rows of the task as fit.
  __attribute__((noinline)) bool run_lines(Rect task, const LineSums& errors,
                                           const LineSums* values) {
    const i64 stride = job_.values.row_stride;
    const int cols = int(task.cols), per_row = ceil_div(cols, V * N), height = kGroups / per_row;
    ColumnSums<N> col_errors;
    LineValues<N> line_values;
    for (int g = 0; g < kGroups; ++g) groups_[g].columns = col_errors.recent + g % per_row * N;
    static_assert(kGroups <= kMaxTerms);
    for (int row = 0, terms = 0; row < task.rows; row += height) {
      const int rows = int(lesser<i64>(height, task.rows - row));
      const char* strip = job_.values.data + (task.row + row) * stride + task.col * 2;
      for (int r = 0; r < rows; ++r) read_along(strip + r * stride, cols, groups_ + r * per_row);
      StripAhead ahead(strip, stride, cols * 2, 2 * height * stride);
      if (!add_groups<true>(rows * per_row, ahead)) return false;
      for (int r = 0; r < rows; ++r) {
        Wide total{};
        for (int g = 0; g < per_row; ++g) total += errors_[r * per_row + g];
        errors.row_squares[row + r] = total.sum();
        if (values)
          line_values.add_row(groups_ + r * per_row, per_row, values->row_squares[row + r],
                              values->row_amax[row + r]);
      }
      terms += rows;
      if (terms + height > kMaxTerms || row + rows == task.rows) {
        col_errors.settle(per_row), terms = 0;
        if (values) line_values.columns.settle(per_row);
      }
    }
    if (!squares_fit(least_, lane_max(observed_))) return false;
    col_errors.add_to(errors.col_squares, unsigned(cols));
    if (values) line_values.add_to(*values, unsigned(cols));
    return true;
  }

  // For blocks that lie across memory, in an AlignedPart. Returns as run_along() does.
  __attribute__((noinline)) bool run_across(Rect task) {
    const i64 stride = job_.values.col_stride;
    const BlockErrors errors = job_.block_errors;
    for (i64 col = task.col; col < task.col + task.cols; col += N) {
      const char* strip = job_.values.data + task.row * 2 + col * stride;
      StripAhead ahead(strip, stride, task.rows * 2, N * stride);
      for (i64 first = 0; first < task.rows; first += kGroups * V) {
        const int blocks = int(lesser<i64>(kGroups * V, task.rows - first));
        read_across(strip + first * 2, stride, blocks);
        for (int g = 0; job_.format.stochastic && g < blocks / V; ++g)
          groups_[g].noise = Noise::from(job_, task.row + first + g / 2 * 2 * V + g % 2, col, 2);
        if (!add_groups(blocks / V, ahead)) return false;
        if (!errors.data) continue;
        double* out = errors.data + col / N * errors.col_stride + task.row + first;
        for (int g = 0; g < blocks / V; g += 2)
          for (int lane = 0; lane < V; ++lane)
            *out++ = errors_[g][lane], *out++ = errors_[g + 1][lane];
      }
    }
    return true;
  }

  ErrorSums finish() const {
    ErrorSums total = no_errors();
    total.xx = xx_.sum();
    total.error = error_.sum();
    // With e = q - x. If every block decodes to zeros, these cancel exactly.
    total.xq = total.xx + xe_.sum();
    total.qq = total.xq + (xe_.sum() + total.error);
    total.block_ratio = block_ratio_.sum();
    total.max_error = lane_max(max_error_);
    total.underflow = lane_sum(underflow_);
    total.overflow = lane_sum(overflow_);
    total.held_blocks = lane_sum(held_);
    total.flushed_blocks = lane_sum(flushed_);
    total.amax = lane_max(observed_);
    histogram_.finish(job_.histogram);
    return total;
  }

 private:
  static constexpr bool kMx = N == kMxBlock;
  static constexpr int kGroups = kBatchItems / (V * N);

  // One block in each lane.
  struct Group {
    vs sizes[N / 2];
    // A block is summed in a unit near enough to its amax that no square leaves fp32's range. The
    // unit is a power of two, so it changes no bit of an error.
    vf unit, per_unit;
    vf encode, decode;  // the second gives units
    vs zero_limit;      // zero_last() of the least magnitude that does not decode to zero
    vu code;
    vi held, live;  // some value is not zero, and some does not decode to zero
    Noise noise;
    // Whether no value clips and, in NVFP4, the unit is 1. That is usual, and saves some steps.
    bool plain;
    vf* columns;  // for run_lines(): the N vectors that its squared errors are added to
  };

  // What add_errors() found in each lane, in the group's unit.
  struct Energies {
    vf signal, error;
    vi vanished;  // the squared errors are too small for fp32
  };

  FPQ_INLINE void read_along(const char* from, int items, Group* group) {
    for (; items > 0; ++group, from += V * N * 2, items -= V * N) {
      char padded[V * N * 2];
      const char* whole = from;
      if (items < V * N) {
        std::memset(padded, 0, sizeof padded);
        whole = static_cast<char*>(std::memcpy(padded, from, std::size_t(items) * 2));
      }
      read_block_sizes<N>(whole, group->sizes);
    }
  }

  // Of each 2 * V blocks, the even ones make one group and the odd ones the next.
  FPQ_INLINE void read_across(const char* from, i64 stride, int blocks) {
    for (int k = 0; k < N / 2; ++k, from += 2 * stride) {
      for (int g = 0; g < blocks / V; g += 2) {
        const vu a = vu(sizes_of(load<vu>(from + g * V * 2)));
        const vu b = vu(sizes_of(load<vu>(from + g * V * 2 + stride)));
        groups_[g].sizes[k] = vs((a & 0xffffu) | b << 16);
        groups_[g + 1].sizes[k] = vs(a >> 16 | (b & 0xffff0000u));
      }
    }
  }

  // Adds groups to the totals, and leaves their blocks' squared errors in errors_. Returns false at
  // a NaN or Inf, or where fp32 sums would not be good to 1e-6. A scale takes long to work out, so
  // all are found first, when one need not wait for another. If `ByColumn`, each value's squared
  // error is also added to its group's `columns`.
  template <bool ByColumn = false>
  __attribute__((noinline)) bool add_groups(int count, StripAhead& ahead) {
    for (int g = 0; g < count; ++g)
      if (!choose_scales(groups_ + g, 1)) return false;
    vi vanished{};
    for (int g = 0; g < count; ++g) {
      ahead.fetch(V * N * 2);
      Group& group = groups_[g];
      const Energies found = !ByColumn && job_.format.stochastic
                                 ? add_errors<false, false, true>(group, group.sizes, errors_[g])
                             : group.plain
                                 ? add_errors<true, ByColumn>(group, group.sizes, errors_[g])
                                 : add_errors<false, ByColumn>(group, group.sizes, errors_[g]);
      vanished |= found.vanished;
      close(group, found);
    }
    return !any(vanished);
  }

  // Counts a group's blocks.
  FPQ_INLINE void close(const Group& group, const Energies& found) {
    block_ratio_ += widen(found.error / max(found.signal, splat(0x1p-100f)));
    held_ -= group.held;
    flushed_ -= group.held & ~group.live;
    u32 bins[V];
    store(bins, histogram_.bins_of(group.code, group.live));
    histogram_.add(bins, V);
  }

  // Gives the first of some groups the scales of the blocks that they make together.
  FPQ_INLINE bool choose_scales(Group* rows, int count) {
    Group& group = *rows;
    vs largest[2] = {};
    for (int r = 0; r < count; ++r)
      for (int k = 0; k < N / 2; ++k) largest[k % 2] = max(largest[k % 2], rows[r].sizes[k]);
    const vf amax = larger_half(max(largest[0], largest[1]));
    const Scale scale = rule_(amax);
    const vi coded = scale.decode > 0.0f, held = amax > 0.0f;
    const vf reach = keep(coded, amax * scale.encode);
    vi unusual = (vi(amax) >= int(kExponent)) | (reach >= overflow_limit_);
    if constexpr (!kMx) unusual |= (amax > 0x1p30f) | (held & (amax < 0x1p-30f));
    group.plain = !any(unusual);
    // A flushed block's own multiplier would overflow. It decodes to zeros with any.
    group.encode = keep(coded, scale.encode);
    if constexpr (kMx) group.unit = scale.decode;
    else group.decode = scale.decode, group.unit = group.per_unit = splat(1.0f);
    if (__builtin_expect(!group.plain, 0)) {
      // If a given amax clips a block to a small part of itself, q is lost in x + e.
      if (any_nonfinite(amax) || any(reach > 2 * overflow_limit_)) return false;
      for (int r = 0; r < count && any(reach > overflow_limit_); ++r)
        count_overflow(rows[r].sizes, last_within(overflow_limit_, scale), coded);
      if constexpr (!kMx) {
        group.unit = min(max(from_bits(bits(amax) & kExponent), splat(0x1p-126f)), splat(0x1p126f));
        group.per_unit = from_bits((254u << 23) - bits(group.unit));
        group.decode *= group.per_unit;
      }
    }

    const vu last_zero = coded ? last_within(underflow_limit_, scale) : splat(0x7f7fu);
    group.zero_limit = vs(in_both_halves(last_zero) ^ ~kPairSizes);
    group.code = scale.code, group.held = held;
    group.live = vi(bits(amax) >> 16) > vi(last_zero);
    observed_ = max(observed_, amax);
    return true;
  }

  // Adds the errors of N / 2 vectors of sizes under a group's scales.
  template <bool Plain, bool ByColumn, bool Random = false>
  FPQ_INLINE Energies add_errors(Group& group, const vs* all_sizes, Wide& error) {
    // The errors are summed in the order of compare(), so that both kernels rank blocks alike.
    vf xx{}, xe{}, ee{}, tops[2] = {};
    vs lost{}, least = least_;
    const vf unit = kMx || !Plain ? group.unit : splat(1.0f);
    vf* __restrict column = ByColumn ? group.columns : nullptr;
    vi zeros{};
    const auto add = [&](vf x, vf& top, int k) {
      const vf y = x * group.encode;
      const vf rounded = Random ? cast_.round_size_at_random(y, group.noise.at(k))
                                : cast_.round_size(Plain ? y : cast_.saturate(y));
      if constexpr (Random) zeros -= rounded == 0.0f;
      const vf a = kMx ? y : Plain ? x : x * group.per_unit;
      const vf e = (kMx ? rounded : rounded * group.decode) - a;
      xx = mul_add(a, a, xx);
      xe = mul_add(a, e, xe);
      ee = mul_add(e, e, ee);
      top = max_size(top, e);
      if constexpr (ByColumn) {
        const vf whole = kMx || !Plain ? e * unit : e;
        *column = mul_add(whole, whole, *column);
        ++column;
      }
    };
#pragma GCC unroll 2
    for (int k = 0; k < N; k += 2) {
      const vs sizes = all_sizes[k / 2], ordered = zero_last(sizes);
      add(BF16::low(vu(sizes)), tops[0], k);
      add(BF16::high(vu(sizes)), tops[1], k + 1);
      // At random, any value may round to zero. Those that were zeros are counted, to be left out.
      lost = Random ? lost - (sizes == 0) : count_below(lost, ordered, group.zero_limit);
      if constexpr (ByColumn) least = min(least, ordered);
    }
    if constexpr (ByColumn) least_ = least;

    const Wide square = kMx || !Plain ? widen(unit) * widen(unit) : wide(1);
    error = widen(ee) * square;
    error_ += error;
    xx_ += widen(xx) * square;
    xe_ += widen(xe) * square;
    max_error_ = max(max_error_, max(tops[0], tops[1]) * unit);
    const vi underflow = Random ? zeros - add_halves(lost) : add_halves(lost);
    if constexpr (Random) group.live = zeros < N;
    underflow_ += underflow;
    // Only values that round to zero can have errors whose squares vanish.
    return {xx, ee, (underflow > 0) & (ee < 0x1p-100f)};
  }

  // The bits of the largest bf16 value that, once scaled, is at most `limit`. The two multipliers
  // are so nearly inverse that it is the nearest value to their estimate, or the one before.
  static FPQ_INLINE vu last_within(float limit, const Scale& scale) {
    const vu nearest = (bits(scale.decode * limit) + 0x8000u) >> 16;
    return nearest + vu(BF16::low(nearest) * scale.encode > limit);
  }

  FPQ_INLINE void count_overflow(const vs* sizes, vu limit, vi coded) {
    vs count{};
    for (int k = 0; k < N / 2; ++k) count = count_below(count, vs(in_both_halves(limit)), sizes[k]);
    overflow_ += add_halves(count) & coded;
  }

  const Job& job_;
  const Cast cast_;
  const decltype(scale_rule<N>(job_)) rule_;
  const float overflow_limit_ = cast_.overflow_threshold();
  const float underflow_limit_ = cast_.underflow_threshold();
  ScaleHistogram& histogram_;
  Group groups_[greater(kGroups, N)];
  Wide errors_[kGroups];
  Wide xx_{}, xe_{}, error_{}, block_ratio_{};
  vf max_error_{}, observed_{};
  vs least_ = zero_last(vs{});  // for run_lines(): what squares_fit() takes
  vi underflow_{}, overflow_{}, held_{}, flushed_{};
};

// Measures a task with the bf16 kernel as far as it can, and the rest with general(rect).
template <int N, class General>
ErrorSums measure_bf16(const Job& job, Rect task, void* scratch, General general) {
  Bf16Measure<N> work(job, *static_cast<ScaleHistogram*>(scratch));
  const BlockErrors errors = job.block_errors;
  if (const Plane in = job.values; job.format.block_rows > 1) {
    // A square block has the same figures in either orientation.
    const bool along = in.col_stride == 2;
    const bool done = !errors.data && !job.format.stochastic && (along || in.row_stride == 2) &&
                      work.run_squares(along ? in : Plane{in.data, in.col_stride, in.row_stride},
                                       along ? task : transposed(task));
    return done ? work.finish() : general(task);
  }
  if (job.values.col_stride == 2 && (!errors.data || errors.col_stride == 1))
    return work.run_along(task) ? work.finish() : general(task);

  const AlignedPart part(task);
  const bool across = job.values.row_stride == 2 && (!errors.data || errors.row_stride == 1);
  if (!across || !work.run_across(part.whole)) return general(task);
  ErrorSums total = work.finish();
  for (const Rect& edge : part.edges)
    if (edge.rows > 0 && edge.cols > 0) merge(total, general(edge));
  return total;
}

}  // namespace
}  // namespace fpq
