// Extremes and central moments of a dense array. NaN and Inf are counted and taken as zero.
#pragma once

#include "../merge.hpp"
#include "dtypes.hpp"

namespace fpq {
namespace {

constexpr int kChunkVectors = 256;

// Each chunk is scaled to unit range and centred on its own mean, so fp32 sums neither overflow,
// underflow nor cancel. `vectors` is even.
template <class T>
ValueSums describe_chunk(const char* data, int vectors) {
  constexpr int per_word = 4 / T::bytes;
  vf x[kChunkVectors];
  for (int i = 0; i < vectors; i += per_word, data += sizeof(vu)) unpack<T>(load<vu>(data), x + i);

  ValueSums sums = no_values();
  sums.count = vectors * V;
  for (;;) {
    vf low = splat(kInf), high = -low;
    vi top{};
    vu least = splat(~0u);
    for (int i = 0; i < vectors; i += 2) {
      const vu a = bits(abs(x[i])), b = bits(abs(x[i + 1]));
      low = min(low, min(x[i], x[i + 1]));
      high = max(high, max(x[i], x[i + 1]));
      top = max(top, max(vi(a), vi(b)));
      least = min(least, min(a - 1u, b - 1u));  // zero wraps to the top
    }
    if (!any(top >= int(kExponent))) {
      sums.min = lane_min(low);
      sums.max = lane_max(high);
      sums.least = lane_min(least == ~0u ? splat(kInf) : from_bits(least + 1u));
      break;
    }
    vi count{};
    for (int i = 0; i < vectors; ++i) {
      const vi finite = abs(x[i]) < kInf;
      count -= ~finite;
      x[i] = keep(finite, x[i]);
    }
    sums.nonfinite = lane_sum(count);
  }

  const u32 exponent = bits(greater(-sums.min, sums.max)) & kExponent;
  const float shrink = from_bits((254u << 23) - lesser(exponent, 253u << 23));
  // The sum cancels, so it alone needs fp64.
  Wide sum[2] = {};
  vf l1[2] = {};
  for (int i = 0; i < vectors; i += 2) {
    for (int j = 0; j < 2; ++j) {
      sum[j] += widen(x[i + j]);
      x[i + j] *= shrink;
      l1[j] += abs(x[i + j]);
    }
  }
  const double n = double(sums.count);
  sums.mean = (sum[0] += sum[1]).sum() / n;
  const float centre = float(sums.mean * shrink);
  vf power[3][2] = {};
  for (int i = 0; i < vectors; i += 2) {
    for (int j = 0; j < 2; ++j) {
      const vf d = x[i + j] - centre, square = d * d;
      power[0][j] += square;
      power[1][j] = mul_add(square, d, power[1][j]);
      power[2][j] = mul_add(square, square, power[2][j]);
    }
  }

  const auto total = [](const vf(&pair)[2]) { return (widen(pair[0]) += widen(pair[1])).sum(); };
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
    while (count - at >= 2 * V) {
      const int vectors = int(lesser<i64>(kChunkVectors, (count - at) / (2 * V) * 2));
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
