// bf16, fp16 and fp32 to and from fp32 vectors. An item sits in the low bits of a 32-bit lane.
#pragma once

#include "simd.hpp"

namespace fpq {
namespace {

struct BF16 {
  static constexpr int bytes = 2;
  static FPQ_INLINE vf low(vu word) { return from_bits(word << 16); }
  static FPQ_INLINE vf high(vu word) { return from_bits(word & 0xffff0000u); }
  // The fp32 bits of the nearest bf16 value, for x that is not NaN.
  static FPQ_INLINE vu rounded(vf x) {
    return (bits(x) + 0x7fffu + ((bits(x) >> 16) & 1u)) & 0xffff0000u;
  }
  static FPQ_INLINE vu narrow(vf x) { return x == x ? rounded(x) >> 16 : splat(0x7fc0u); }
};

struct FP16 {
  static constexpr int bytes = 2;
  static FPQ_INLINE vf high(vu word) { return low(word >> 16); }
  static FPQ_INLINE vf low(vu word) {
#if FPQ_AVX512
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(word)));
#elif FPQ_AVX2
    const __m256i items = __m256i(word & 0xffffu);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(items), _mm256_extracti128_si256(items, 1)));
#else
    const vi size = vi(word & 0x7fffu);
    const vu normal = (vu(size) << 13) + (112u << 23);
    const vf value = size < 0x400 ? to_float(size) * 0x1p-24f : from_bits(normal);
    return from_bits(bits(value) | (vu(size > 0x7bff) & kExponent) | ((word << 16) & kSign));
#endif
  }
  static FPQ_INLINE vu narrow(vf x) {
#if FPQ_AVX512
    const vu code = vu(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
#elif FPQ_AVX2
    const vu code = vu(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
#else
    const vf size = min(abs(x), splat(65536.0f));
    const vu normal = (bits(size) - (112u << 23) + 0xfffu + ((bits(size) >> 13) & 1u)) >> 13;
    // The last place of 0.5 is 2^-24, fp16's smallest subnormal.
    const vu subnormal = bits(size + 0.5f) - bits(0.5f);
    const vu code = (size < 0x1p-14f ? subnormal : normal) | ((bits(x) & kSign) >> 16);
#endif
    return x == x ? code : splat(0x7e00u);
  }
};

struct FP32 {
  static constexpr int bytes = 4;
  static FPQ_INLINE vf low(vu word) { return from_bits(word); }
  static FPQ_INLINE vu narrow(vf x) { return bits(x); }
};

template <class Body>
FPQ_INLINE auto with_dtype(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(BF16{});
  if (dtype == DType::fp16) return body(FP16{});
  return body(FP32{});
}

// Writes the one or two values that each lane of `word` holds.
template <class T>
FPQ_INLINE void unpack(vu word, vf* out) {
  out[0] = T::low(word);
  if constexpr (T::bytes == 2) out[1] = T::high(word);
}

template <class T>
FPQ_INLINE vu pack(const vf* values) {
  if constexpr (T::bytes == 2) return T::narrow(values[0]) | T::narrow(values[1]) << 16;
  return T::narrow(values[0]);
}

}  // namespace
}  // namespace fpq
