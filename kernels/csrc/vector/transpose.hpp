// Moves V rows of memory into and out of vectors that hold one row per lane.
#pragma once

#include "simd.hpp"

namespace fpq {
namespace {

// Interleaves runs of Width lanes from one half of each 16 bytes of two vectors.
template <int Width, int Half>
struct Interleave {
  static constexpr int at(int i) {
    const int slot = i % 4 / Width;
    return slot % 2 * V + i / 4 * 4 + Half * 2 + slot / 2 * Width + i % Width;
  }
};

// Transposes each 4x4 square of 32-bit words. It is its own inverse.
FPQ_INLINE void transpose_squares(vu (&w)[4]) {
  const vu a = shuffle<Interleave<1, 0>>(w[0], w[1]), b = shuffle<Interleave<1, 1>>(w[0], w[1]);
  const vu c = shuffle<Interleave<1, 0>>(w[2], w[3]), d = shuffle<Interleave<1, 1>>(w[2], w[3]);
  w[0] = shuffle<Interleave<2, 0>>(a, c);
  w[1] = shuffle<Interleave<2, 1>>(a, c);
  w[2] = shuffle<Interleave<2, 0>>(b, d);
  w[3] = shuffle<Interleave<2, 1>>(b, d);
}

// 16 bytes from each of V/4 places.
FPQ_INLINE vu load_quads(const char* from, i64 stride) {
#if FPQ_AVX2
  return vu(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(from)),
                                    load<__m128i>(from + stride), 1));
#elif FPQ_AVX512
  __m512i all = _mm512_castsi128_si512(load<__m128i>(from));
  all = _mm512_inserti32x4(all, load<__m128i>(from + stride), 1);
  all = _mm512_inserti32x4(all, load<__m128i>(from + 2 * stride), 2);
  return vu(_mm512_inserti32x4(all, load<__m128i>(from + 3 * stride), 3));
#else
  char all[V * 4];
  for (int i = 0; i < V / 4; ++i) std::memcpy(all + 16 * i, from + i * stride, 16);
  return load<vu>(all);
#endif
}

// Spreads the bytes of `all` over places `stride` apart, Bytes to each.
template <int Bytes, class T>
FPQ_INLINE void store_pieces(char* to, i64 stride, T all) {
#if FPQ_AVX2
  const __m128i low = _mm256_castsi256_si128(__m256i(all));
  const __m128i high = _mm256_extracti128_si256(__m256i(all), 1);
  if constexpr (Bytes == 16) {
    store(to, low);
    store(to + stride, high);
  } else {
    store(to, low[0]);
    store(to + stride, __m128d(low)[1]);
    store(to + 2 * stride, high[0]);
    store(to + 3 * stride, __m128d(high)[1]);
  }
#else
  for (int i = 0; i < V * 4 / Bytes; ++i)
    std::memcpy(to + i * stride, reinterpret_cast<const char*>(&all) + Bytes * i, Bytes);
#endif
}

// Calls take(i, word) for the first `words` words of V rows; `words` is a multiple of 4.
template <class Take>
FPQ_INLINE void read_rows(const char* from, i64 stride, int words, Take take) {
  for (int i = 0; i < words; i += 4, from += 16) {
    vu w[4];
    for (int j = 0; j < 4; ++j) w[j] = load_quads(from + j * stride, 4 * stride);
    transpose_squares(w);
    for (int j = 0; j < 4; ++j) take(i + j, w[j]);
  }
}

template <class Give>
FPQ_INLINE void write_rows(char* to, i64 stride, int words, Give give) {
  for (int i = 0; i < words; i += 4, to += 16) {
    vu w[4] = {give(i), give(i + 1), give(i + 2), give(i + 3)};
    transpose_squares(w);
    for (int j = 0; j < 4; ++j) store_pieces<16>(to + j * stride, 4 * stride, w[j]);
  }
}

// V consecutive items, one to a lane.
template <int Bytes>
FPQ_INLINE vu load_items(const char* from) {
  if constexpr (Bytes == 4) return load<vu>(from);
#if FPQ_AVX2
  if constexpr (Bytes == 2) return vu(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  return vu(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(from))));
#elif FPQ_AVX512
  if constexpr (Bytes == 2) return vu(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  return vu(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#else
  using shorts = std::uint16_t __attribute__((vector_size(V * 2)));
  using bytes = std::uint8_t __attribute__((vector_size(V)));
  if constexpr (Bytes == 2) return __builtin_convertvector(load<shorts>(from), vu);
  return __builtin_convertvector(load<bytes>(from), vu);
#endif
}

template <int Bytes>
FPQ_INLINE void store_items(void* to, vu items) {
  using shorts = std::uint16_t __attribute__((vector_size(V * 2)));
  using bytes = std::uint8_t __attribute__((vector_size(V)));
  if constexpr (Bytes == 4) store(to, items);
  else if constexpr (Bytes == 2) store(to, __builtin_convertvector(items, shorts));
  else store(to, __builtin_convertvector(__builtin_convertvector(items, shorts), bytes));
}

struct BytesOfSquares {
  static constexpr std::uint8_t at(int i) {
    return std::uint8_t(i / 16 * 16 + i % 4 * 4 + i % 16 / 4);
  }
};
struct WordsOfQuads {
  static constexpr int at(int i) { return i % (V / 4) * 4 + i / (V / 4); }
};

// Byte j of every lane goes to V consecutive bytes at to + j * stride.
FPQ_INLINE void store_byte_columns(char* to, i64 stride, vu word) {
  const vu squares = vu(shuffle<BytesOfSquares>(vb(word), vb(word)));
  store_pieces<V>(to, stride, shuffle<WordsOfQuads>(squares, squares));
}

}  // namespace
}  // namespace fpq
