#include "driver.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "merge.hpp"
#include "pool.hpp"

namespace fpq {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef FPQ_EMULATE_AVX512
  const bool has_avx512 = true;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  if (has_avx2 && has_avx512) sets.push_back({"avx512", &avx512::kernels});
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#endif
  sets.push_back({"baseline", &baseline::kernels});
  return sets;
}

namespace {

constexpr i64 kTaskItems = 1 << 17;

// Rectangles whose edges fall on block boundaries, numbered in memory order.
class Cut {
 public:
  // If `both_ways`, each rectangle is also a task of the transposed job, in any format.
  Cut(const Job& job, bool whole_rows, bool both_ways = false)
      : rows_(job.rows), cols_(job.cols), along_(along_rows(job.values) && !both_ways) {
    const i64 least_rows = std::max(16, job.format.block_rows);
    const i64 all_cols = round_up<i64>(std::max<i64>(cols_, 1), 256);
    if (along_) {
      width_ = whole_rows ? all_cols : std::min(all_cols, kTaskItems / 8);
      height_ =
          std::clamp<i64>(round_up(kTaskItems / width_, least_rows), least_rows, kMaxTaskRows);
    } else {
      height_ = whole_rows ? 512 : kMaxTaskRows;
      width_ = whole_rows ? all_cols : kCrossTaskCols;
    }
    down_ = ceil_div(rows_, height_);
    across_ = ceil_div(cols_, width_);
  }

  i64 count() const { return down_ * across_; }

  Rect operator[](i64 index) const {
    const i64 row = (along_ ? index / across_ : index % down_) * height_;
    const i64 col = (along_ ? index % across_ : index / down_) * width_;
    return {row, col, std::min(height_, rows_ - row), std::min(width_, cols_ - col)};
  }

 private:
  i64 rows_, cols_;
  bool along_;
  i64 height_, width_, down_, across_;
};

// Runs tasks in waves, so that unmerged results take bounded memory.
template <class Result, class Task, class Merge>
Result reduce(i64 count, int threads, Result total, Task task, Merge merge_into) {
  if (count == 1) {
    const auto only = [&](i64, void* scratch) { merge_into(total, task(0, scratch)); };
    run_tasks(1, 1, std::cref(only));
    return total;
  }
  constexpr i64 wave = 1 << 14;
  std::vector<Result> results(std::size_t(std::min(count, wave)));
  for (i64 first = 0; first < count; first += wave) {
    const i64 size = std::min(wave, count - first);
    const auto one = [&](i64 i, void* scratch) {
      results[std::size_t(i)] = task(first + i, scratch);
    };
    run_tasks(size, threads, std::cref(one));
    for (i64 i = 0; i < size; ++i) merge_into(total, results[std::size_t(i)]);
  }
  return total;
}

// On the bits, which keeps NaN and does not depend on the caller's treatment of subnormals.
void keep_larger(float& top, float other) {
  u32 a, b;
  std::memcpy(&a, &top, 4);
  std::memcpy(&b, &other, 4);
  if (b > a) top = other;
}

bool is_dense(const Job& job) {
  const i64 item = item_bytes(job.dtype), down = job.values.row_stride,
            across = job.values.col_stride;
  return (across == item && (job.rows == 1 || down == job.cols * item)) ||
         (down == item && (job.cols == 1 || across == job.rows * item));
}

// fp8:row scales by each row's amax, which is no input or result of the call.
bool needs_row_amax(const Job& job) { return job.format.block_cols == 0 && job.amax_per_row; }

bool scales_by_amax(const Job& job) {
  return !job.stored.present &&
         (job.format.rule == ScaleRule::two_level || job.format.block_cols == 0);
}

// Whether the scales derive from the plain amax of the matrix, which both orientations share.
bool scales_by_own_amax(const Job& job) {
  return scales_by_amax(job) && !job.amax_per_row && !job.format.rht;
}

}  // namespace

void Driver::find_amax(const Job& job, bool finite_only) const {
  if (!job.amax_per_row && !job.format.rht && is_dense(job)) {
    const i64 count = job.rows * job.cols, step = 2 * kTaskItems;
    const auto part = [&](i64 i, void*) {
      const char* start = job.values.data + i * step * item_bytes(job.dtype);
      return kernels.dense_amax(start, std::min(step, count - i * step), job.dtype);
    };
    *job.amax = reduce(ceil_div(count, step), threads, 0.0f, part, keep_larger);
    if (std::isfinite(*job.amax)) return;
  }
  float* per_row = job.amax_per_row ? job.amax : nullptr;
  if (per_row) std::fill_n(per_row, job.rows, 0.0f);
  const Cut cut(job, job.amax_per_row);
  const auto part = [&](i64 i, void* scratch) {
    return kernels.amax(job, cut[i], finite_only, per_row, scratch);
  };
  const float top = reduce(cut.count(), threads, 0.0f, part, keep_larger);
  if (!job.amax_per_row) *job.amax = top;
}

PreparedJob::PreparedJob(const Driver& driver, const Job& given, bool amax_given, bool finite_only)
    : job(given), result_(given.amax) {
  if (!scales_by_amax(job) || (amax_given && !needs_row_amax(job))) return;
  if (!job.amax || needs_row_amax(job)) {
    row_amax_.resize(job.amax_per_row ? std::size_t(job.rows) : 0);
    job.amax = job.amax_per_row ? row_amax_.data() : &own_amax_;
  }
  driver.find_amax(job, finite_only);
}

void PreparedJob::report(float observed) const {
  if (!scales_by_amax(job) || needs_row_amax(job)) *result_ = observed;
}

void Driver::quantize(const Job& given, bool amax_given) const {
  const PreparedJob prepared(*this, given, amax_given, false);
  const Job& job = prepared.job;
  const Cut cut(job, false);
  const auto part = [&](i64 i, void* scratch) { return kernels.quantize(job, cut[i], scratch); };
  prepared.report(reduce(cut.count(), threads, 0.0f, part, keep_larger));
}

void Driver::quantize_both(const Job& rowwise, const Job& columnwise, bool rowwise_given,
                           bool columnwise_given) const {
  const PreparedJob rows(*this, rowwise, rowwise_given, false);
  const bool shared = !rowwise_given && !columnwise_given && scales_by_own_amax(rowwise) &&
                      scales_by_own_amax(columnwise);
  if (shared) *columnwise.amax = *rowwise.amax;
  const PreparedJob columns(*this, columnwise, columnwise_given || shared, false);

  // Tasks are cut for the job that reads across memory. The other finds each in the cache.
  const bool rows_first = !along_rows(rowwise.values);
  const Job &first = (rows_first ? rows : columns).job, &second = (rows_first ? columns : rows).job;
  const Cut cut(first, false, true);
  // A strip of a task fits a smaller cache, but a transposed result needs the whole task to fill
  // its cache lines.
  const bool transposes = along_rows(first.codes) || !along_rows(second.codes);
  const i64 step = transposes ? kCrossTaskCols
                              : std::max({64, first.format.block_cols, second.format.block_rows});
  using Both = std::array<float, 2>;
  const auto part = [&](i64 i, void* scratch) {
    const Rect task = cut[i];
    Both observed{};
    for (i64 done = 0; done < task.cols; done += step) {
      const Rect strip{task.row, task.col + done, task.rows, std::min(step, task.cols - done)};
      keep_larger(observed[0], kernels.quantize(first, strip, scratch));
      keep_larger(observed[1], kernels.quantize(second, transposed(strip), scratch));
    }
    return observed;
  };
  const Both observed = reduce(cut.count(), threads, Both{}, part, [](Both& a, const Both& b) {
    keep_larger(a[0], b[0]), keep_larger(a[1], b[1]);
  });
  rows.report(observed[!rows_first]);
  columns.report(observed[rows_first]);
}

void Driver::fake_quantize(const Job& given) const {
  const PreparedJob prepared(*this, given, given.amax != nullptr, given.decoded.finite_only);
  const Job& job = prepared.job;
  const Cut cut(job, false);
  const auto part = [&](i64 i, void* scratch) { kernels.fake_quantize(job, cut[i], scratch); };
  run_tasks(cut.count(), threads, std::cref(part));
}

void Driver::dequantize(const Job& job) const {
  const Cut cut(job, false);
  run_tasks(cut.count(), threads,
            [&](i64 i, void* scratch) { kernels.dequantize(job, cut[i], scratch); });
}

void Driver::compensate(const Job& job, const float* spread) const {
  constexpr i64 step = 4096;
  run_tasks(ceil_div(job.rows, step), threads, [&](i64 i, void*) {
    kernels.compensate(job, {i * step, 0, std::min(step, job.rows - i * step), job.cols}, spread);
  });
}

Measured Driver::measure(const Job& given) const {
  const PreparedJob prepared(*this, given, given.amax != nullptr, true);
  const Cut cut(given, given.format.block_cols == 0);
  return measure_tasks(prepared.job, cut.count(), [&](const Job& job, i64 i, void* scratch) {
    return kernels.measure(job, cut[i], scratch);
  });
}

Measured Driver::measure_tasks(Job job, i64 count, const MeasureTask& task) const {
  Measured found{};
  job.histogram = found.histogram;
  const bool tabulated = !job.stored.present && !has_free_scales(job);
  const auto part = [&](i64 i, void* scratch) {
    // Within a task, where subnormal scales are sure not to be flushed.
    if (i == 0 && tabulated) kernels.tabulate_scales(job, found.scale_table);
    return task(job, i, scratch);
  };
  static_cast<ErrorSums&>(found) = reduce(count, threads, no_errors(), part,
                                          [](ErrorSums& a, const ErrorSums& b) { merge(a, b); });
  if (job.stored.scale_table) std::copy_n(job.stored.scale_table, 256, found.scale_table);
  if (scales_by_amax(job) && !job.amax_per_row) found.scaling_amax = *job.amax;
  return found;
}

ValueSums Driver::describe(const char* data, i64 count, DType dtype) const {
  const auto part = [&](i64 i, void*) {
    return kernels.describe(data + i * kTaskItems * item_bytes(dtype),
                            std::min(kTaskItems, count - i * kTaskItems), dtype);
  };
  return reduce(ceil_div(count, kTaskItems), threads, no_values(), part,
                [](ValueSums& a, const ValueSums& b) { merge(a, b); });
}

}  // namespace fpq
