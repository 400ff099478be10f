#include "survey.hpp"

#include <algorithm>
#include <optional>

#include "merge.hpp"
#include "pool.hpp"

namespace fpq {
namespace {

constexpr i64 kTaskRows = 256;

// Writes the decoded values of a strip of the untransposed matrix to `buffer`, as fp32.
void decode_strip(const Kernels& kernels, Job job, bool columnwise, Rect strip, float* buffer,
                  void* scratch) {
  // The plane's corner is where the matrix's would be, so that the strip falls on the buffer.
  const auto skipped = std::uintptr_t(strip.row * kDecodedPitch + strip.col) * 4;
  Plane plane{reinterpret_cast<char*>(std::uintptr_t(buffer) - skipped), kDecodedPitch * 4, 4};
  if (columnwise) {
    std::swap(plane.row_stride, plane.col_stride);
    strip = transposed(strip);
  }
  if (job.stored.present) {
    job.values = plane, job.dtype = DType::fp32;
    kernels.dequantize(job, strip, scratch);
  } else {
    job.decoded = {plane, DType::fp32, true};
    kernels.fake_quantize(job, strip, scratch);
  }
}

// Each task sums into arrays of its own, which are then added in order. So no result depends on the
// number of threads. A *segment* is the rows that one task and one row of cells have in common.
class ChannelParts {
 public:
  ChannelParts(const Rows& x, Cells cells, bool with_amax)
      : x_(x), cells_(cells), across_(ceil_div<i64>(x.cols, kLinePieceCols)) {
    for (i64 row = 0; row < x.rows;
         row = std::min(cells.row_end(row), round_up(row + 1, kTaskRows)))
      starts_.push_back(row);
    row_squares_.resize(std::size_t(across_ * x.rows));
    col_squares_.resize(starts_.size() * std::size_t(x.cols));
    if (with_amax) row_amax_.resize(row_squares_.size()), col_amax_.resize(col_squares_.size());
    starts_.push_back(x.rows);
  }

  i64 task_count() const { return ceil_div(x_.rows, kTaskRows) * across_; }

  // Tasks are numbered down the columns. Side by side, two threads would wait for the same pages of
  // a mapped file.
  Rect task(i64 index) const {
    const i64 down = ceil_div(x_.rows, kTaskRows);
    const i64 row = index % down * kTaskRows, col = index / down * kLinePieceCols;
    return {row, col, std::min(kTaskRows, x_.rows - row),
            std::min<i64>(kLinePieceCols, x_.cols - col)};
  }

  // Calls visit(part) for the part of a strip in each segment. A strip is some rows of a task.
  template <class Visit>
  void for_each_part(Rect strip, Visit visit) const {
    auto next = std::upper_bound(starts_.begin(), starts_.end(), strip.row);
    for (i64 row = strip.row, end = row + strip.rows; row < end; row = *next++)
      visit(Rect{row, strip.col, std::min(end, *next) - row, strip.cols});
  }

  // Where the sums of such a part go.
  LineSums sums_of(Rect part) {
    const auto next = std::upper_bound(starts_.begin(), starts_.end(), part.row);
    const i64 row_at = part.col / kLinePieceCols * x_.rows + part.row;
    const i64 col_at = (next - starts_.begin() - 1) * x_.cols + part.col;
    const bool with_amax = !row_amax_.empty();
    return {row_squares_.data() + row_at, col_squares_.data() + col_at,
            with_amax ? row_amax_.data() + row_at : nullptr,
            with_amax ? col_amax_.data() + col_at : nullptr};
  }

  // Sums a strip. `decoded`, unless null, holds its decoded values.
  void add(const Kernels& kernels, Rect strip, const float* decoded) {
    for_each_part(strip, [&](Rect part) {
      kernels.sum_lines({sums_of(part),
                         x_.data + part.row * x_.row_stride + part.col * item_bytes(x_.dtype),
                         x_.row_stride, x_.dtype, int(part.rows), int(part.cols),
                         decoded ? decoded + (part.row - strip.row) * kDecodedPitch : nullptr});
    });
  }

  // Sums the errors of a strip, by decoding a few rows at a time.
  void add_errors(const Kernels& kernels, const Job& job, bool columnwise, Rect strip,
                  void* scratch) {
    float* buffer = reinterpret_cast<float*>(static_cast<char*>(scratch) + kScratchBytes);
    const i64 height = std::max(32, columnwise ? job.format.block_cols : job.format.block_rows);
    for (i64 done = 0; done < strip.rows; done += height) {
      const Rect rows{strip.row + done, strip.col, std::min(height, strip.rows - done), strip.cols};
      decode_strip(kernels, job, columnwise, rows, buffer, scratch);
      add(kernels, rows, buffer);
    }
  }

  void finish(const ChannelArrays& out) const {
    const auto add = [](double a, double b) { return a + b; };
    fold(row_squares_, x_.rows, out.row_squares, add);
    fold(col_squares_, x_.cols, out.col_squares, add);
    fold(row_amax_, x_.rows, out.row_amax, greater<float>);
    fold(col_amax_, x_.cols, out.col_amax, greater<float>);
    for (std::size_t segment = 0; out.heat && segment + 1 < starts_.size(); ++segment) {
      const double* squares = col_squares_.data() + segment * std::size_t(x_.cols);
      double* cell = out.heat + cells_.row_of(starts_[segment]) * (cells_.col_of(x_.cols - 1) + 1);
      for (i64 col = 0; col < x_.cols; ++cell) {
        double sum = 0;
        for (const i64 end = std::min(x_.cols, cells_.col_end(col)); col < end;)
          sum += squares[col++];
        *cell += sum;
      }
    }
  }

 private:
  template <class T, class Combine>
  static void fold(const std::vector<T>& parts, i64 length, T* out, Combine combine) {
    for (const T* part = parts.data(); part != parts.data() + parts.size(); part += length)
      for (i64 i = 0; i < length; ++i) out[i] = combine(out[i], part[i]);
  }

  Rows x_;
  Cells cells_;
  i64 across_;
  std::vector<i64> starts_;  // of each segment, and then the end of the last
  std::vector<double> row_squares_, col_squares_;
  std::vector<float> row_amax_, col_amax_;
};

}  // namespace

void sum_channel_values(const Driver& driver, const Rows& x, const ChannelArrays& out) {
  ChannelParts parts(x, {x.rows, x.cols, 0, 0}, true);
  run_tasks(parts.task_count(), driver.threads,
            [&](i64 i, void*) { parts.add(driver.kernels, parts.task(i), nullptr); });
  parts.finish(out);
}

void sum_channel_errors(const Driver& driver, const Rows& x, const Job& given, bool columnwise,
                        Cells cells, const ChannelArrays& out) {
  const PreparedJob prepared(driver, given, given.amax != nullptr, true);
  ChannelParts parts(x, cells, false);
  run_tasks(parts.task_count(), driver.threads, [&](i64 i, void* scratch) {
    parts.add_errors(driver.kernels, prepared.job, columnwise, parts.task(i), scratch);
  });
  parts.finish(out);
}

Measured measure_channels(const Driver& driver, const Rows& x, const Job& given, bool columnwise,
                          Cells cells, const ChannelArrays& errors_out,
                          const ChannelArrays* values_out) {
  const PreparedJob prepared(driver, given, given.amax != nullptr, true);
  if (columnwise || !is_common_bf16(prepared.job)) {
    if (values_out) sum_channel_values(driver, x, *values_out);
    sum_channel_errors(driver, x, prepared.job, columnwise, cells, errors_out);
    return driver.measure(prepared.job);
  }
  const Kernels& kernels = driver.kernels;
  ChannelParts errors(x, cells, false);
  std::optional<ChannelParts> values;
  if (values_out) values.emplace(x, cells, true);
  const auto task = [&](const Job& job, i64 i, void* scratch) {
    ErrorSums total = no_errors();
    errors.for_each_part(errors.task(i), [&](Rect part) {
      const LineSums value_sums = values ? values->sums_of(part) : LineSums{};
      ErrorSums sums;
      if (!kernels.measure_lines(job, part, errors.sums_of(part), values ? &value_sums : nullptr,
                                 sums, scratch)) {
        sums = kernels.measure(job, part, scratch);
        errors.add_errors(kernels, job, false, part, scratch);
        if (values) values->add(kernels, part, nullptr);
      }
      merge(total, sums);
    });
    return total;
  };
  const Measured found = driver.measure_tasks(prepared.job, errors.task_count(), task);
  errors.finish(errors_out);
  if (values) values->finish(*values_out);
  return found;
}

std::vector<RankedBlock> rank_blocks(const double* errors, i64 rows, i64 cols, bool by_columns,
                                     Cells cells, double* largest, i64 count) {
  const auto worse = [](RankedBlock a, RankedBlock b) {
    return a.first > b.first || (a.first == b.first && a.second < b.second);
  };
  // A heap with the least bad of the worst blocks in front.
  std::vector<RankedBlock> worst;
  const auto consider = [&](RankedBlock block) {
    if (i64(worst.size()) == count) {
      if (!worse(block, worst.front())) return;
      std::pop_heap(worst.begin(), worst.end(), worse);
      worst.pop_back();
    }
    worst.push_back(block);
    std::push_heap(worst.begin(), worst.end(), worse);
  };
  const i64 cells_across = cells.col_of(cols - 1) + 1;
  for (i64 row = 0; row < rows; ++row, errors += cols) {
    double* cell = largest + cells.row_of(row) * cells_across;
    for (i64 first = 0, end = cells.col_end(0); first < cols; first = end, end += cells.width) {
      const i64 last = std::min(end, cols);
      double top = 0;
      for (i64 col = first; col < last; ++col) top = greater(top, errors[col]);
      *cell = greater(*cell, top), ++cell;
      if (count == 0 || (i64(worst.size()) == count && top < worst.front().first)) continue;
      for (i64 col = first; col < last; ++col)
        consider({errors[col], by_columns ? col * rows + row : row * cols + col});
    }
  }
  std::sort_heap(worst.begin(), worst.end(), worse);
  return worst;
}

}  // namespace fpq
