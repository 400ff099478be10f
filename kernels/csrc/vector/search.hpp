// The scale search for FP4: each block tries the scale codes around its usual one, and keeps the
// one with the least squared error. fpq_kernels/reference/search.py is the specification.
#pragma once

#include "scales.hpp"

namespace fpq {
namespace {

// One block of each of V rows. `Weighted` says whether its columns have weights.
template <int Length, bool Weighted>
class SearchedBlock {
 public:
  // `col` is the block's first column. Columns past the end of the matrix hold zeros.
  SearchedBlock(const Job& job, const vf* values, i64 col) {
    for (int k = 0; k < Length; ++k) sizes_[k] = abs(values[k]);
    if constexpr (Weighted)
      for (int k = 0; k < Length; ++k)
        weights_[k] = splat(col + k < job.cols ? job.column_weights[col + k] : 0.0f);
  }

  // The candidates are the E4M3 codes from 3 below the usual one to 8 above.
  FPQ_INLINE Scale best(const TwoLevelScales& rule, vf amax) const {
    constexpr int offsets[] = {0, -1, -2, -3, 1, 2, 3, 4, 5, 6, 7, 8};
    // A scale of zero would hide its error, so only a block of zeros keeps one.
    const vi least = -(amax > 0.0f), usual = max(vi(rule.usual_code(amax)), least);
    vi best_code = usual;
    vf best_error{};
    for (int first = 0; first < 12; first += 4) {
      vi code[4];
      vf scale[4], encode[4], error[4];
      for (int c = 0; c < 4; ++c) {
        code[c] = min(max(usual + offsets[first + c], least), vi{} + 126);
        scale[c] = e4m3_value(code[c]);
        encode[c] = rule.encode(scale[c]);
      }
      sum_errors(encode, error);
      for (int c = 0; c < 4; ++c) {
        const vf total = error[c] * (scale[c] * scale[c]);
        const vi better = first + c ? total < best_error : vi{} - 1;
        best_code = better ? code[c] : best_code;
        best_error = better ? total : best_error;
      }
    }
    return rule.nearest(e4m3_value(best_code));
  }

  // The only other candidate is half the usual scale, since twice it offers no new value.
  FPQ_INLINE Scale best(const PowerOfTwoScales& rule, vf amax) const {
    const Scale usual = rule(amax);
    const vu lower = vu(max(vi(usual.code) - 1, vi{}));
    const vf encode[2] = {usual.encode, power_of_two(254u - lower)};
    vf error[2];
    sum_errors(encode, error);
    const vu code = error[1] * 0.25f < error[0] ? lower : usual.code;
    return {code, power_of_two(254u - code), power_of_two(code)};
  }

 private:
  static FPQ_INLINE vf e4m3_value(vi code) {
    return code < 8 ? to_float(code) * 0x1p-9f : from_bits((vu(code) << 20) + (120u << 23));
  }

  // Sums each candidate's errors in index order, in units of its own scale. Several candidates go
  // side by side, so that no addition waits for the one before it.
  template <int N>
  FPQ_INLINE void sum_errors(const vf (&encode)[N], vf (&error)[N]) const {
    const vf magic = splat(0x1p22f), negated = splat(-0x1p22f);
    for (int c = 0; c < N; ++c) error[c] = vf{};
#pragma GCC unroll 2
    for (int k = 0; k < Length; ++k) {
#pragma GCC unroll 4
      for (int c = 0; c < N; ++c) {
        const vf y = sizes_[k] * encode[c], clipped = min(y, splat(6.0f));
        // The last place of 2^22 times a value is E2M1's spacing there, so the first sum rounds.
        const vf step = max(clipped, splat(1.5f));
        const vf delta = mul_add(step, magic, mul_add(step, negated, clipped)) - y;
        if constexpr (Weighted) error[c] += (delta * delta) * weights_[k];
        else error[c] += delta * delta;
      }
    }
  }

  vf sizes_[Length], weights_[Weighted ? Length : 1];
};

template <int Length, class Rule>
FPQ_INLINE Scale search_scale(const Job& job, const Rule& rule, const vf* values, vf amax,
                              i64 col) {
  if (job.column_weights) return SearchedBlock<Length, true>(job, values, col).best(rule, amax);
  return SearchedBlock<Length, false>(job, values, col).best(rule, amax);
}

}  // namespace
}  // namespace fpq
