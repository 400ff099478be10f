// Casts between fp32 and any small float of the OCP Microscaling specification: nearest, ties to
// even, saturating. One body serves every type; a type is only its Element record.
#pragma once

#include "simd.hpp"

namespace fpq {
namespace {

class Cast {
 public:
  explicit Cast(const Element& e)
      : max_(splat(e.max)),
        min_normal_(splat(u32(128 - e.bias) << 23)),
        to_magic_(splat(u32(23 - e.mantissa_bits) << 23 | 1u << 22)),
        magic_ratio_(from_bits(bits(1.0f) + to_magic_)),
        shift_(23 - e.mantissa_bits),
        bias_code_(u32(128 - e.bias) << e.mantissa_bits),
        element_(e) {}

  // The nearest value of the type. NaN gives the largest.
  FPQ_INLINE vf round(vf y) const { return round_in_range(max(min(y, max_), -max_)); }

  // For |y| below overflow_threshold().
  FPQ_INLINE vf round_in_range(vf y) const {
    const vf magic = from_bits(binade(y) + to_magic_);
    return (y + magic) - magic;
  }

  // The same for a magnitude, in one operation fewer where multiply and add are fused.
  FPQ_INLINE vf round_size(vf size) const {
    const vf power = from_bits(binade(size));
    return mul_add(power, -magic_ratio_, mul_add(power, magic_ratio_, size));
  }

  // Rounds away from zero with a chance equal to the distance from the value nearer zero.
  FPQ_INLINE vf round_at_random(vf y, vu random) const {
    const vf size = min(abs(y), max_);
    const vu step = binade(size) - (u32(23 - shift_) << 23);
    const vf steps = size * from_bits((254u << 23) - step);
    const vi whole = truncate(steps);
    const vi up = to_float(vi(random >> 8)) * 0x1p-24f < steps - to_float(whole);
    return with_sign(to_float(whole - up) * from_bits(step), y);
  }

  FPQ_INLINE vf saturate(vf size) const { return min(size, max_); }

  // The code of a magnitude below overflow_threshold(), plus bias_code(), which a caller can take
  // off many codes at once.
  FPQ_INLINE vu biased_code(vf size) const {
    const vu power = binade(size), magic = power + to_magic_;
    return bits(size + from_bits(magic)) - magic + (power >> shift_);
  }
  u32 bias_code() const { return bias_code_; }
  FPQ_INLINE vu code(vf size) const { return biased_code(saturate(size)) - bias_code_; }

  // The value of the code in the low bits of each lane.
  FPQ_INLINE vf decode(vu code) const {
    const int sign_bit = element_.bits - 1, mantissa_bits = 23 - shift_;
    const vi size = vi(code & ((1u << sign_bit) - 1));
    const vf subnormal = to_float(size) * from_bits(min_normal_ - (u32(mantissa_bits) << 23));
    const vf normal = from_bits((vu(size) << shift_) + (u32(127 - element_.bias) << 23));
    vf value = size < (1 << mantissa_bits) ? subnormal : normal;
    const vi infinite = element_.has_inf ? (bits(value) & ~kExponent) == 0 : vi{};
    value = value > max_ ? (infinite ? splat(kInf) : splat(__builtin_nanf(""))) : value;
    return from_bits(bits(value) | code >> sign_bit << 31);
  }

  // Halfway from the largest value to the next one, were there a next one.
  float overflow_threshold() const {
    return element_.max + from_bits((bits(element_.max) & kExponent) - (u32(24 - shift_) << 23));
  }

  // Halfway from zero to the smallest subnormal. Up to here, values round to zero.
  float underflow_threshold() const {
    return from_bits(u32(127 - element_.bias - element_.mantissa_bits) << 23);
  }

 private:
  // The power of two at or below |y|, and no less than the smallest normal. Adding 1.5 times
  // 2^shift of it leaves a sum whose last place is the type's spacing there, so the addition
  // rounds.
  FPQ_INLINE vu binade(vf y) const {
    return bits(max(from_bits(bits(y) & kExponent), from_bits(min_normal_)));
  }

  vf max_;
  vu min_normal_, to_magic_;
  vf magic_ratio_;
  int shift_;
  u32 bias_code_;
  Element element_;
};

}  // namespace
}  // namespace fpq
