// Statistics of one-byte scales, from a count of the blocks that have each byte.
//
// This is ScaleSums.of in fpq_kernels/sums.py, which takes longer than measuring a small tensor.
#pragma once

#include <algorithm>
#include <cmath>

#include "job.hpp"

namespace fpq {

struct Moments {
  i64 count;
  double mean, m2, m3, m4;
};

class ScaleSummary {
 public:
  // The layout of fpq_kernels/histogram.py.
  struct __attribute__((packed)) Entry {
    float scale;
    i64 count;
  };

  // `table` has the value of each of the 256 bytes, and `counts` its blocks.
  ScaleSummary(const float* table, const u64* counts) {
    for (int code = 0; code < 256; ++code)
      if (counts[code]) insert(std::fabs(table[code]), i64(counts[code]));
  }

  // The moments of of(scale), over the blocks.
  template <class Of>
  Moments moments(Of of) const {
    Moments m{};
    if (size == 0) return m;
    // From the first value, so that equal values leave no rounding behind.
    double values[256], sum = 0;
    for (int i = 0; i < size; ++i) {
      values[i] = of(double(entries[i].scale));
      m.count += entries[i].count;
      sum += (values[i] - values[0]) * double(entries[i].count);
    }
    m.mean = values[0] + sum / double(m.count);
    for (int i = 0; i < size; ++i) {
      const double d = values[i] - m.mean, weighted = d * d * double(entries[i].count);
      m.m2 += weighted, m.m3 += weighted * d, m.m4 += weighted * d * d;
    }
    return m;
  }

  Entry entries[256];  // in rising order of scale, each scale once
  int size = 0;

 private:
  void insert(float scale, i64 count) {
    int at = size;
    while (at > 0 && entries[at - 1].scale > scale) --at;
    if (at > 0 && entries[at - 1].scale == scale) {
      entries[at - 1].count += count;
      return;
    }
    std::copy_backward(entries + at, entries + size, entries + size + 1);
    entries[at] = {scale, count};
    ++size;
  }
};

}  // namespace fpq
