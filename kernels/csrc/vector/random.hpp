// Random bits for stochastic rounding: a pure function of the key and an element's row and column.
// fpq_kernels/reference/noise.py is the specification.
#pragma once

#include "simd.hpp"

namespace fpq {
namespace {

// An element's bits are mixed() of its row's key plus column_term() of its column.
FPQ_INLINE u32 column_term(i64 col) { return u32(col) * 0x9e3779b9u; }

// MurmurHash3's 32-bit finaliser.
FPQ_INLINE vu mixed(vu x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The noise of a run of elements in each lane.
struct Noise {
  vu start;

  // Lane i starts at row + i * down and col + i * across.
  static FPQ_INLINE Noise from(const Job& job, i64 row, i64 col, int down = 1, int across = 0) {
    const vu lanes = vu(lane_index()), rows = lanes * u32(down) + u32(job.first_row + row);
    const vu keys = mixed(mixed(rows ^ u32(job.random_key)) + u32(job.random_key >> 32));
    return {keys + column_term(job.first_col + col) + lanes * column_term(across)};
  }

  FPQ_INLINE vu at(i64 k) const { return mixed(start + column_term(k)); }
};

}  // namespace
}  // namespace fpq
