// Extremes and central moments of a dense array. NaN and Inf are counted and taken as zero.
#pragma once

#include "../merge.hpp"
#include "dtypes.hpp"

namespace fpq {
namespace {

constexpr int kChunkVectors = 256;

// Sums are kept in this many parts, so that one addition need not wait for the last.
constexpr int kParts = V == 16 ? 4 : 2;

// Each chunk is scaled to unit range and centred on its own mean, so fp32 sums neither overflow,
// underflow nor cancel. `vectors` is a multiple of kParts.
template <class T>
ValueSums describe_chunk(const char* data, int vectors) {
  constexpr int per_word = 4 / T::bytes;
  vf x[kChunkVectors];
  vf low = splat(kInf), high = -low;
  vu least = splat(~0u);
  const auto extend = [&](vf a, vf b) {
    low = min(low, min(a, b));
    high = max(high, max(a, b));
    // Doubling drops the sign, and then zero wraps to the top.
    least = min(least, min(bits(a) * 2 - 1u, bits(b) * 2 - 1u));
  };
  // The sum cancels, so it alone needs fp64. It also shows any NaN or Inf.
  Wide sum[2] = {};
  for (int i = 0; i < vectors; i += 2) {
    for (int j = 0; j < 2; j += per_word)
      unpack<T>(load<vu>(data + (i + j) * V * T::bytes), x + i + j);
    // This pass fetches the first half of the next chunk, and the last pass the second half.
    prefetch(data, (kChunkVectors + i / 2) * V * T::bytes);
    extend(x[i], x[i + 1]);
    for (int j = 0; j < 2; ++j) sum[j] += widen(x[i + j]);
  }

  ValueSums sums = no_values();
  sums.count = vectors * V;
  if (!__builtin_isfinite(sum[0].sum() + sum[1].sum())) {
    low = splat(kInf), high = -low, least = splat(~0u), sum[0] = sum[1] = Wide{};
    vi count{};
    for (int i = 0; i < vectors; ++i) {
      const vi finite = abs(x[i]) < kInf;
      count -= ~finite;
      x[i] = keep(finite, x[i]);
      extend(x[i], x[i]);
      sum[0] += widen(x[i]);
    }
    sums.nonfinite = lane_sum(count);
  }
  sums.min = lane_min(low);
  sums.max = lane_max(high);
  sums.least = lane_min(least == ~0u ? splat(kInf) : from_bits((least + 1u) / 2));
  const double n = double(sums.count);
  sums.mean = (sum[0] += sum[1]).sum() / n;

  const u32 exponent = bits(greater(-sums.min, sums.max)) & kExponent;
  const float shrink = from_bits((254u << 23) - lesser(exponent, 253u << 23));
  const float centre = float(sums.mean * shrink);
  vf l1[kParts] = {}, power[3][kParts] = {};
  for (int i = 0; i < vectors; i += kParts) {
    prefetch(data, (kChunkVectors + (vectors + i) / 2) * V * T::bytes);
    if (kParts * V * T::bytes > 128)
      prefetch(data, (kChunkVectors + (vectors + i) / 2) * V * T::bytes + 64);
    for (int j = 0; j < kParts; ++j) {
      const vf shrunk = x[i + j] * shrink, d = shrunk - centre, square = d * d;
      l1[j] += abs(shrunk);
      power[0][j] += square;
      power[1][j] = mul_add(square, d, power[1][j]);
      power[2][j] = mul_add(square, square, power[2][j]);
    }
  }

  const auto total = [](const vf(&parts)[kParts]) {
    Wide all{};
    for (const vf& part : parts) all += widen(part);
    return all.sum();
  };
  const double unit = 1.0 / shrink, d = sums.mean * shrink - centre;
  const double s2 = total(power[0]), s3 = total(power[1]), s4 = total(power[2]);
  sums.l1 = total(l1) * unit;
  sums.m2 = greater(0.0, s2 - n * d * d) * unit * unit;
  sums.m3 = (s3 - d * (3 * s2 - 2 * n * d * d)) * unit * unit * unit;
  sums.m4 = greater(0.0, s4 - d * (4 * s3 - d * (6 * s2 - 3 * n * d * d))) * (unit * unit) *
            (unit * unit);
  return sums;
}

ValueSums describe(const char* data, i64 count, DType dtype) {
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    ValueSums total = no_values();
    i64 at = 0;
    while (count - at >= kParts * V) {
      const int vectors = int(lesser<i64>(kChunkVectors, (count - at) / (kParts * V) * kParts));
      merge(total, describe_chunk<T>(data + at * T::bytes, vectors));
      at += vectors * V;
    }
    for (; at < count; ++at) {
      u32 item = 0;
      std::memcpy(&item, data + at * T::bytes, T::bytes);
      const float value = T::low(splat(item))[0];
      const bool finite = __builtin_isfinite(value);
      const float x = finite ? value : 0.0f, size = __builtin_fabsf(x);
      merge(total, {1, !finite, x, 0, 0, 0, size, x, x, size > 0 ? size : kInf});
    }
    return total;
  });
}

}  // namespace
}  // namespace fpq
