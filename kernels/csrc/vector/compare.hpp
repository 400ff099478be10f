// The sums that compare a run of values x with its decoded values q, right at any magnitude.
#pragma once

#include "simd.hpp"

namespace fpq {
namespace {

struct RunSums {
  Wide xx, xq, qq, error;
  vf max_error;
  vi underflow;
  vi held;  // some x is not zero
  vi live;  // some q is not zero
};

// A q that overflowed fp32 was rounded up to 2^128, and is measured as that.
__attribute__((noinline)) void compare_in_double(const vf* x, const vf* q, int count,
                                                 RunSums& sums) {
  Wide xx{}, xq{}, qq{}, error{}, top{};
  for (int k = 0; k < count; ++k) {
    const Wide a = widen(x[k]), b = max(min(widen(q[k]), wide(0x1p128)), wide(-0x1p128));
    const Wide e = b - a;
    xx += a * a;
    xq += a * b;
    qq += b * b;
    error += e * e;
    top = max(top, max(e, a - b));
  }
  sums.xx = xx, sums.xq = xq, sums.qq = qq, sums.error = error;
  for (int lane = 0; lane < V; ++lane)
    sums.max_error[lane] = float(lesser(top[lane], double(kFloatMax)));
}

// A longer fp32 sum would lose more than 1e-6 to one large term.
constexpr int kMaxTerms = 32;

// Sums at most kMaxTerms in fp32, and again in fp64 if a square came near either end of fp32's
// range. decoded(k) gives q; it is also left in `q`.
template <class Decoded>
FPQ_INLINE RunSums compare(const vf* x, vf* q, int count, Decoded decoded) {
  vf xx{}, xq{}, qq{}, error{}, top{};
  vi underflow{};
  vu seen{};
#pragma GCC unroll 4
  for (int k = 0; k < count; ++k) {
    const vf a = x[k], b = q[k] = decoded(k), e = b - a;
    xx = mul_add(a, a, xx);
    xq = mul_add(a, b, xq);
    qq = mul_add(b, b, qq);
    error = mul_add(e, e, error);
    top = max(top, abs(e));
    underflow -= (b == 0.0f) & (a != 0.0f);
    seen |= bits(b);
  }
  const vi live = (seen << 1) != 0u, held = live | (underflow > 0);
  RunSums sums{widen(xx), widen(xq), widen(qq), widen(error), top, underflow, held, live};
  constexpr float least = 0x1p-110f, most = 0x1p120f;
  if (any(~(xx + qq < most) | (held & (xx < least)) | (live & (qq < least)) |
          ((top > 0.0f) & (error < least)))) {
    RunSums exact = sums;
    compare_in_double(x, q, count, exact);
    return exact;
  }
  return sums;
}

// For a run of any length that is already decoded.
inline RunSums compare(const vf* x, vf* q, int count) {
  RunSums all{};
  for (int at = 0; at < count; at += kMaxTerms) {
    const RunSums part =
        compare(x + at, q + at, lesser(count, kMaxTerms), [&](int k) { return q[at + k]; });
    if (count <= kMaxTerms) return part;
    all.xx += part.xx;
    all.xq += part.xq;
    all.qq += part.qq;
    all.error += part.error;
    all.max_error = max(all.max_error, part.max_error);
    all.underflow += part.underflow;
    all.held |= part.held;
    all.live |= part.live;
  }
  return all;
}

}  // namespace
}  // namespace fpq
