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
        per_unit_(from_bits(splat(u32(126 + e.bias + e.mantissa_bits + 24) << 23))),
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

  // Rounds a magnitude up with a chance equal to its distance from the value below. It counts in
  // units of 2^-24 of the spacing, so that the top 24 bits of `random` can be taken off exactly.
  FPQ_INLINE vf round_size_at_random(vf size, vu random) const {
    size = saturate(size);
    const vu unit = binade(size) - (u32(24 + 23 - shift_) << 23);
    const vu units = vu(ceiling(size * from_bits((254u << 23) - unit)));
    return to_float(vi((units - (random >> 8) + 0xffffffu) & 0xff000000u)) * from_bits(unit);
  }
  FPQ_INLINE vf round_at_random(vf y, vu random) const {
    return with_sign(round_size_at_random(abs(y), random), y);
  }

  // The code of that. Codes rise with the value up to the least normal, and then with its bits.
  FPQ_INLINE vu code_at_random(vf size, vu random) const {
    const vf least = from_bits(min_normal_), normal = max(saturate(size), least);
    const vu below = vu(ceiling(min(size, least) * per_unit_));
    const vu above = (bits(normal) - min_normal_) << (24 - shift_);
    return (below + above + (~random >> 8)) >> 24;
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
  vf magic_ratio_, per_unit_;
  int shift_;
  u32 bias_code_;
  Element element_;
};

}  // namespace
}  // namespace fpq
