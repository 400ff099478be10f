// How the sums of two parts combine into the sums of the whole.
#pragma once

#include "job.hpp"

namespace fpq {
namespace {

constexpr ErrorSums no_errors() {
  ErrorSums sums{};
  sums.scale_min = kInf;
  return sums;
}

inline void merge(ErrorSums& a, const ErrorSums& b) {
  a.xx += b.xx;
  a.xq += b.xq;
  a.qq += b.qq;
  a.error += b.error;
  a.block_ratio += b.block_ratio;
  a.max_error = greater(a.max_error, b.max_error);
  a.scale_sum += b.scale_sum;
  a.scale_squares += b.scale_squares;
  a.log_sum += b.log_sum;
  a.log_squares += b.log_squares;
  a.scale_min = lesser(a.scale_min, b.scale_min);
  a.scale_max = greater(a.scale_max, b.scale_max);
  a.nonfinite += b.nonfinite;
  a.nonfinite_decoded += b.nonfinite_decoded;
  a.underflow += b.underflow;
  a.overflow += b.overflow;
  a.held_blocks += b.held_blocks;
  a.flushed_blocks += b.flushed_blocks;
  a.amax = greater(a.amax, b.amax);
}

constexpr ValueSums no_values() { return {0, 0, 0, 0, 0, 0, 0, kInf, -kInf, kInf}; }

// Restates the central sums about mean + shift.
inline void recentre(ValueSums& s, double shift) {
  const double n = double(s.count), d = -shift;
  s.m4 += d * (4 * s.m3 + d * (6 * s.m2 + d * d * n));
  s.m3 += d * (3 * s.m2 + d * d * n);
  s.m2 += d * d * n;
}

inline void merge(ValueSums& a, ValueSums b) {
  if (b.count == 0) return;
  const double n = double(a.count + b.count), gap = b.mean - a.mean;
  const double step = gap * (double(b.count) / n);
  recentre(a, step);
  recentre(b, step - gap);
  a.mean += step;
  a.m2 += b.m2;
  a.m3 += b.m3;
  a.m4 += b.m4;
  a.l1 += b.l1;
  a.count += b.count;
  a.nonfinite += b.nonfinite;
  a.min = lesser(a.min, b.min);
  a.max = greater(a.max, b.max);
  a.least = lesser(a.least, b.least);
}

}  // namespace
}  // namespace fpq
