// Whole-matrix operations: cuts a job into tasks, runs them, and merges their results in order.
// The cut depends on the job alone, so no result depends on the number of threads.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "job.hpp"

namespace fpq {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this processor can run, fastest first.
std::vector<InstructionSet> instruction_sets();

// What `measure` found in a whole matrix.
struct Measured : ErrorSums {
  // The blocks that do not decode to zeros: by scale byte, or by the top bits of an fp32 scale.
  u64 histogram[kHistogramBins];
  float scale_table[256];  // the whole multiplier of each scale byte, if bytes were counted
  float scaling_amax;      // what the tensor scale derives from, if there is just one
};

struct Driver {
  const Kernels& kernels;
  int threads;

  // Fills job.amax. NaN is always skipped, and Inf too if `finite_only`.
  void find_amax(const Job& job, bool finite_only) const;
  // job.amax is read if `amax_given`, and otherwise written.
  void quantize(const Job& job, bool amax_given) const;
  // Two jobs on the same values, one the transpose of the other, in one pass over them.
  void quantize_both(const Job& rowwise, const Job& columnwise, bool rowwise_given,
                     bool columnwise_given) const;
  void dequantize(const Job& job) const;
  void compensate(const Job& job, const float* spread) const;
  // In these two, a null job.amax stands for the matrix's own.
  void fake_quantize(const Job& job) const;
  Measured measure(const Job& job) const;
  // Measures a prepared job that the caller has cut into `count` tasks. Each is run by
  // task(job, index, scratch), and must pass that job on to the kernels.
  using MeasureTask = std::function<ErrorSums(const Job&, i64, void*)>;
  Measured measure_tasks(Job job, i64 count, const MeasureTask& task) const;
  ValueSums describe(const char* data, i64 count, DType dtype) const;
};

// A job that is ready for the kernels: any amax that its scales derive from has been found.
class PreparedJob {
 public:
  // An amax that is not given is written to given.amax, unless that is null.
  PreparedJob(const Driver& driver, const Job& given, bool amax_given, bool finite_only);
  PreparedJob(const PreparedJob&) = delete;

  // A format without a tensor scale has the amax that the kernels saw as its result.
  void report(float observed) const;

  Job job;

 private:
  float* result_;
  float own_amax_ = 0;
  std::vector<float> row_amax_;
};

}  // namespace fpq
