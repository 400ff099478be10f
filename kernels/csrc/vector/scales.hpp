// From a block's amax to its scale, by each rule. fpq_kernels/reference/scales.py is the
// specification; every operation here is one fp32 operation, in the same order.
#pragma once

#include "element.hpp"

namespace fpq {
namespace {

struct Scale {
  vu code;    // as stored: a byte, or the bits of an fp32
  vf encode;  // value to element
  vf decode;  // element to value, the tensor scale included
};

// E8M0. Byte 0 is 2^-127, an fp32 subnormal.
FPQ_INLINE vf power_of_two(vu byte) {
  return from_bits(vu(max(vi(byte << 23), vi(splat(1u << 22)))));
}

class PowerOfTwoScales {
 public:
  explicit PowerOfTwoScales(const Format& f) {
    const Element& e = f.element;
    if (f.rule == ScaleRule::rceil) factor_ = 1.0f / e.max;
    else emax_ = int(bits(e.max) >> 23) - 127;
    if (f.rule == ScaleRule::rceil || f.rule == ScaleRule::ceil) carry_ = (1u << 23) - 1;
    if (f.rule == ScaleRule::even) carry_ = 1u << (22 - e.mantissa_bits);
  }

  FPQ_INLINE Scale operator()(vf amax) const {
    const vf v = amax * factor_;
    const vi exponent = (vi((bits(v) + carry_) >> 23) & (v > 0x1p-127f)) - emax_;
    const vu byte = vu(min(max(exponent, vi{}), vi{} + 254));
    return {byte, power_of_two(254u - byte), power_of_two(byte)};
  }

 private:
  float factor_ = 1;
  int emax_ = 0;
  u32 carry_ = 0;
};

FPQ_INLINE Scale fp32_scale(const Format& f, vf amax) {
  vf encode = f.element.max / amax;
  encode = encode < kInf ? encode : splat(f.encode_cap);
  encode = ((amax > 0.0f) & (amax < kInf)) ? encode : splat(1.0f);
  if (f.rule == ScaleRule::fp32_pow2) encode = from_bits(bits(encode) & kExponent);
  const vf decode = 1.0f / encode;
  return {bits(decode), encode, decode};
}

// NVFP4: an E4M3 or UE5M3 scale per block under an fp32 scale per tensor or per row.
class TwoLevelScales {
 public:
  TwoLevelScales(const Format& f, vf tensor_amax)
      : amax(tensor_amax), range(f.element.max * f.scale_max), cast_(f.scale_element) {
    global = min(range / amax, splat(kFloatMax));
    global = ((amax > 0.0f) & (global > 0.0f)) ? global : splat(1.0f);
    inverse_ = 1.0f / global;
    per_amax_ = global * (1.0f / f.element.max);
    // Scale times amax can overflow though the decoded scale cannot. A power of two changes no bit.
    headroom_ = amax > 0x1p100f ? splat(0x1p20f) : splat(1.0f);
    lowered_ = amax / headroom_;
    per_range_ = 1.0f / range;
  }

  FPQ_INLINE Scale operator()(vf block_amax) const { return nearest(block_amax * per_amax_); }

  FPQ_INLINE Scale nearest(vf ideal) const {
    const vf scale = cast_.round(ideal);
    return {cast_.code(ideal), encode(scale), whole(scale)};
  }
  FPQ_INLINE vu usual_code(vf block_amax) const { return cast_.code(block_amax * per_amax_); }
  FPQ_INLINE vf encode(vf scale) const { return min(1.0f / (scale * inverse_), splat(kFloatMax)); }
  FPQ_INLINE vf round(vf ideal) const { return cast_.round(ideal); }
  FPQ_INLINE vf decode(vu code) const { return whole(cast_.decode(code)); }

  vf amax, global;
  float range;

 private:
  FPQ_INLINE vf whole(vf scale) const { return ((scale * lowered_) * per_range_) * headroom_; }

  Cast cast_;
  vf inverse_, per_amax_, headroom_, lowered_;
  float per_range_;
};

// Writes the whole multiplier of each scale byte, for a job with one-byte scales and one amax.
inline void tabulate_scales(const Job& job, float* table) {
  const bool two_level = job.format.rule == ScaleRule::two_level;
  const TwoLevelScales rule(job.format, splat(two_level ? *job.amax : 1.0f));
  for (int first = 0; first < 256; first += V) {
    const vu codes = vu(lane_index() + first);
    store(table + first, two_level ? rule.decode(codes) : power_of_two(codes));
  }
}

// The job's amax for the V rows from `row` on.
inline vf given_amax(const Job& job, i64 row) {
  if (!job.amax_per_row) return splat(*job.amax);
  if (row + V <= job.rows) return load<vf>(job.amax + row);
  vf amax{};
  for (int lane = 0; row + lane < job.rows; ++lane) amax[lane] = job.amax[row + lane];
  return amax;
}

}  // namespace
}  // namespace fpq
