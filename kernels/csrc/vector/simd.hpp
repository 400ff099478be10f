// Vector types and the few operations that GCC's and Clang's vector extensions do not spell well.
// FPQ_LANES is 4, 8 or 16. Every intrinsic has a portable form beside it.
#pragma once

#include <cstring>
#include <utility>

#include "../job.hpp"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#if FPQ_LANES == 8 && defined(__AVX2__) && defined(__FMA__)
#define FPQ_AVX2 1
#elif FPQ_LANES == 16 && defined(__AVX512F__)
#define FPQ_AVX512 1
#elif FPQ_LANES == 4 && defined(__SSE2__)
#define FPQ_SSE2 1
#endif

#ifndef FPQ_INLINE
#define FPQ_INLINE inline __attribute__((always_inline))
#endif

namespace fpq {
namespace {

constexpr int V = FPQ_LANES;

using vf = float __attribute__((vector_size(V * 4)));
using vi = std::int32_t __attribute__((vector_size(V * 4)));  // also masks: all ones for true
using vu = u32 __attribute__((vector_size(V * 4)));
using vs = std::int16_t __attribute__((vector_size(V * 4)));
using vb = std::uint8_t __attribute__((vector_size(V * 4)));
using vd = double __attribute__((vector_size(V * 4)));

constexpr u32 kSign = 0x80000000u, kExponent = 0x7f800000u;

template <class T>
FPQ_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
FPQ_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Fetches the line at `bytes` past `base`, which need not lie within any array, into cache `Level`.
template <int Level = 2>
FPQ_INLINE void prefetch(const char* base, i64 bytes) {
  const std::uintptr_t at = std::uintptr_t(base) + std::uintptr_t(bytes);
  __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 4 - Level);
}

FPQ_INLINE u32 bits(float x) { return load<u32>(&x); }
FPQ_INLINE float from_bits(u32 x) { return load<float>(&x); }
FPQ_INLINE vu bits(vf x) { return vu(x); }
FPQ_INLINE vf from_bits(vu x) { return vf(x); }
FPQ_INLINE vu splat(u32 x) { return vu{} + x; }
FPQ_INLINE vf splat(float x) { return from_bits(splat(bits(x))); }
FPQ_INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
FPQ_INLINE vi truncate(vf x) { return __builtin_convertvector(x, vi); }
FPQ_INLINE vi ceiling(vf x) {
#if FPQ_AVX512
  return vi(_mm512_cvt_roundps_epi32(x, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC));
#elif FPQ_AVX2
  return truncate(_mm256_ceil_ps(x));
#else
  return truncate(x) - (to_float(truncate(x)) < x);
#endif
}
FPQ_INLINE vf abs(vf x) { return from_bits(bits(x) & ~kSign); }
FPQ_INLINE vf keep(vi mask, vf x) { return from_bits(bits(x) & vu(mask)); }
FPQ_INLINE vf with_sign(vf size, vf x) { return from_bits(bits(size) | (bits(x) & kSign)); }

// These return b where either side is NaN.
template <class T>
FPQ_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
FPQ_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
#if FPQ_AVX512
FPQ_INLINE vf min(vf a, vf b) { return _mm512_min_ps(a, b); }
FPQ_INLINE vf max(vf a, vf b) { return _mm512_max_ps(a, b); }
#elif FPQ_AVX2
FPQ_INLINE vf min(vf a, vf b) { return _mm256_min_ps(a, b); }
FPQ_INLINE vf max(vf a, vf b) { return _mm256_max_ps(a, b); }
#elif FPQ_SSE2
FPQ_INLINE vf min(vf a, vf b) { return _mm_min_ps(a, b); }
FPQ_INLINE vf max(vf a, vf b) { return _mm_max_ps(a, b); }
#endif

// The larger of `size` and |x|. If either is NaN, the result means nothing.
FPQ_INLINE vf max_size(vf size, vf x) {
#if FPQ_AVX512
  return _mm512_range_ps(size, x, 0b1011);
#else
  return max(size, abs(x));
#endif
}

// It is fused on some targets, so a stored byte may depend on it only if the product is exact.
FPQ_INLINE vf mul_add(vf a, vf b, vf c) {
#if FPQ_AVX2
  return _mm256_fmadd_ps(a, b, c);
#elif FPQ_AVX512
  return _mm512_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

FPQ_INLINE bool any(vi mask) {
#if FPQ_AVX2
  return _mm256_movemask_ps(__m256(mask));
#elif FPQ_AVX512
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif FPQ_SSE2
  return _mm_movemask_ps(__m128(mask));
#else
  int found = 0;
  for (int lane = 0; lane < V; ++lane) found |= mask[lane];
  return found;
#endif
}

FPQ_INLINE vi lane_index() {
  vi index{};
  for (int lane = 0; lane < V; ++lane) index[lane] = lane;
  return index;
}

// Lane i of the result is lane Pick::at(i) of a and b laid end to end.
template <class Pick, class T, int... I>
FPQ_INLINE T shuffle(T a, T b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, T{Pick::at(I)...});
#endif
}
template <class Pick, class T>
FPQ_INLINE T shuffle(T a, T b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int Distance>
struct Swapped {
  static constexpr int at(int i) { return i ^ Distance; }
};

// Combines all the lanes, by halves.
template <int Bytes = V * 2, class T, class Combine>
FPQ_INLINE auto fold_lanes(T x, Combine combine) {
  constexpr int lane_bytes = sizeof x[0];
  if constexpr (Bytes < lane_bytes) return x[0];
  else if constexpr (Bytes == 2) return combine(x, T(vu(x) >> 16))[0];
  else
    return fold_lanes<Bytes / 2>(combine(x, T(shuffle<Swapped<Bytes / 4>>(vu(x), vu(x)))), combine);
}

template <class T>
FPQ_INLINE auto lane_max(T x) {
  return fold_lanes(x, [](T a, T b) { return max(a, b); }) + 0;
}
FPQ_INLINE float lane_min(vf x) { return -lane_max(-x); }
FPQ_INLINE double lane_total(vd x) {
  return fold_lanes(x, [](vd a, vd b) { return a + b; });
}
FPQ_INLINE i64 lane_sum(vi x) {
  i64 sum = 0;
  for (int lane = 0; lane < V; ++lane) sum += x[lane];
  return sum;
}

// V doubles. Two native vectors compile far better than one of twice the width.
struct Wide {
  vd low, high;

  FPQ_INLINE Wide& operator+=(Wide other) {
    low += other.low;
    high += other.high;
    return *this;
  }
  FPQ_INLINE double operator[](int lane) const {
    return lane < V / 2 ? low[lane] : high[lane - V / 2];
  }
  FPQ_INLINE double sum() const { return lane_total(low + high); }
};

FPQ_INLINE Wide operator-(Wide a, Wide b) { return {a.low - b.low, a.high - b.high}; }
FPQ_INLINE Wide operator*(Wide a, Wide b) { return {a.low * b.low, a.high * b.high}; }
FPQ_INLINE Wide operator/(Wide a, Wide b) { return {a.low / b.low, a.high / b.high}; }
FPQ_INLINE Wide min(Wide a, Wide b) { return {min(a.low, b.low), min(a.high, b.high)}; }
FPQ_INLINE Wide max(Wide a, Wide b) { return {max(a.low, b.low), max(a.high, b.high)}; }
FPQ_INLINE Wide wide(double x) { return {vd{} + x, vd{} + x}; }

// Inf in place of zero, for a divisor that gives zero there.
FPQ_INLINE Wide or_infinity(Wide x) {
  const vd inf = vd{} + double(kInf);
  return {x.low > 0.0 ? x.low : inf, x.high > 0.0 ? x.high : inf};
}

FPQ_INLINE Wide widen(vf x) {
#if FPQ_AVX2
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(x)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
#elif FPQ_AVX512
  return {_mm512_cvtps_pd(_mm512_castps512_ps256(x)),
          _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))};
#else
  using doubles = double __attribute__((vector_size(V * 8)));
  const doubles all = __builtin_convertvector(x, doubles);
  return load<Wide>(&all);
#endif
}

}  // namespace
}  // namespace fpq
