// Transformer Engine's 16-point random Hadamard transform, in the summation order of
// fpq_kernels/reference/hadamard.py.
#pragma once

#include "dtypes.hpp"

namespace fpq {
namespace {

constexpr float kBF16Max = 0x1.fep127f;

FPQ_INLINE void butterfly(vf& a, vf& b) {
  const vf sum = a + b;
  b = a - b;
  a = sum;
}

// Two stages at a time, so that the operands stay in registers. Inputs come in divided by 16, which
// keeps every partial sum finite; the result is a quarter of the orthonormal transform.
template <class In, class Out>
FPQ_INLINE void hadamard(In in, Out out) {
  vf w[16];
#pragma GCC unroll 4
  for (int i = 0; i < 16; i += 4) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) w[i + j] = in(i + j);
    butterfly(w[i], w[i + 1]), butterfly(w[i + 2], w[i + 3]);
    butterfly(w[i], w[i + 2]), butterfly(w[i + 1], w[i + 3]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    butterfly(w[i], w[i + 4]), butterfly(w[i + 8], w[i + 12]);
    butterfly(w[i], w[i + 8]), butterfly(w[i + 4], w[i + 12]);
#pragma GCC unroll 4
    for (int j = 0; j < 16; j += 4) out(i + j, w[i + j]);
  }
}

// NaN passes through.
FPQ_INLINE vf saturate(vf x, float limit) { return max(splat(-limit), min(splat(limit), x)); }

// Rounded to bf16 and saturating. Adding zero turns -0 into +0, as a matrix product does.
inline void rotate(const float* signs, const vf* x, vf* out) {
  hadamard([=](int i) { return x[i] * (signs[i] / 16); },
           [out](int i, vf w) {
             const vf rounded = from_bits(BF16::rounded(saturate(w * 4.0f + 0.0f, kBF16Max)));
             out[i] = abs(w) < kInf ? rounded : w;
           });
}

// Values up to this need no care for overflow, in either direction of the transform.
constexpr float kModerate = 0x1p100f;

inline void rotate_moderate(const float* signs, const vf* x, vf* out) {
  hadamard(
      [=](int i) { return x[i] * (signs[i] / 16); },
      [out](int i, vf w) { out[i] = from_bits(BF16::rounded(mul_add(w, splat(4.0f), vf{}))); });
}

template <class In, class Out>
FPQ_INLINE void unrotate_moderate(const float* signs, In in, Out out) {
  hadamard([=](int i) { return in(i) * (1.0f / 16); },
           [=](int i, vf w) { out(i, w * (signs[i] * 4)); });
}

inline void unrotate(const float* signs, vf* q) {
  hadamard([q](int i) { return saturate(q[i], kFloatMax) * (1.0f / 16); },
           [=](int i, vf w) { q[i] = saturate(w * (signs[i] * 4), kFloatMax); });
}

}  // namespace
}  // namespace fpq
