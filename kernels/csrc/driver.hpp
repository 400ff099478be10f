// Whole-matrix operations: cuts a job into tasks, runs them, and merges their results in order.
// The cut depends on the job alone, so no result depends on the number of threads.
#pragma once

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

struct Driver {
  const Kernels& kernels;
  int threads;

  // Fills job.amax. NaN is always skipped, and Inf too if `finite_only`.
  void find_amax(const Job& job, bool finite_only) const;
  // job.amax is read if `amax_given`, and otherwise written.
  void quantize(Job job, bool amax_given) const;
  void dequantize(const Job& job) const;
  // job.amax is needed only by formats with a tensor scale.
  ErrorSums measure(Job job) const;
  ValueSums describe(const char* data, i64 count, DType dtype) const;
};

}  // namespace fpq
