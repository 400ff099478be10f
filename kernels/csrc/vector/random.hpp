// Random bits for stochastic rounding: a pure function of the key and an element's row and column.
// fpq_kernels/reference/noise.py is the specification.
#pragma once

#include "simd.hpp"

namespace fpq {
namespace {

class Noise {
 public:
  // For the group of V rows that starts at `row`, from column `col` on.
  Noise(const Job& job, i64 row, i64 col) {
    const vu rows = vu(lane_index()) + u32(job.first_row + row);
    start_ = mix(mix(rows ^ u32(job.random_key)) + u32(job.random_key >> 32)) +
             u32(job.first_col + col) * kStride;
  }

  FPQ_INLINE vu at(int k) const { return mix(start_ + u32(k) * kStride); }

 private:
  static constexpr u32 kStride = 0x9e3779b9u;

  // MurmurHash3's 32-bit finaliser.
  static FPQ_INLINE vu mix(vu x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }

  vu start_;
};

}  // namespace
}  // namespace fpq
