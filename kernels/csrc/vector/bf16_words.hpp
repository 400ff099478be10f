// What the bf16 kernels share: how they cut up a task, and arithmetic on pairs of bf16 values.
//
// The general kernels widen a tile to fp32 and transpose it. The bf16 kernels read memory in order
// and keep two values in each 32-bit lane, a *word*, for as long as they can. They serve the common
// formats, and hand a task back to the general kernels if it holds anything out of the ordinary.
#pragma once

#include <type_traits>

#include "dtypes.hpp"
#include "scales.hpp"
#include "transpose.hpp"

namespace fpq {
namespace {

// How many values have their scales found together. They stay in the L1 cache until they are used.
constexpr int kBatchItems = 2048;

template <int N>
using Length = std::integral_constant<int, N>;

// Calls body(length) with the length of an MX or NVFP4 block as a compile-time constant.
template <class Body>
FPQ_INLINE auto with_block_length(const Job& job, Body body) {
  if (job.format.block_cols == kMxBlock) return body(Length<kMxBlock>{});
  return body(Length<kNvBlock>{});
}

struct Fp32Scales {
  const Format& format;

  FPQ_INLINE Scale operator()(vf amax) const { return fp32_scale(format, amax); }
};

template <int N>
FPQ_INLINE auto scale_rule(const Job& job) {
  if constexpr (N == kMxBlock) return PowerOfTwoScales(job.format);
  else if constexpr (N == kFp8Block) return Fp32Scales{job.format};
  else return TwoLevelScales(job.format, splat(*job.amax));
}

// Where a job's blocks run along memory, cuts a task into *spans* of consecutive values. A span is
// a row, or the whole task if its rows follow one another with no gap and no short block,
// and no value depends on which row it is in.
struct Spans {
  i64 rows, items;  // in one span

  Spans(const Job& job, Rect task, bool results_have_no_gap) : cols_(task.cols) {
    const bool joined = results_have_no_gap && !job.format.stochastic &&
                        job.format.block_rows == 1 && task.cols % job.format.block_cols == 0 &&
                        job.values.row_stride == task.cols * 2;
    rows = joined ? task.rows : 1;
    items = rows * task.cols;
  }

  // The bytes from an item of `bits` to the one that is reached about two batches later.
  i64 ahead(const Plane& plane, int bits) const {
    constexpr int later = 2 * kBatchItems;
    const bool in_line = plane.row_stride == cols_ * bits / 8 || cols_ > later;
    return in_line ? later * bits / 8 : later / cols_ * plane.row_stride;
  }

 private:
  i64 cols_;
};

// Where a job's blocks run across memory, splits a task into the part that fills whole vectors and
// blocks, and the two ragged strips that are left. Any of the three may be empty.
struct AlignedPart {
  Rect whole, edges[2];

  explicit AlignedPart(Rect task) {
    constexpr int step = greater(4 * V, kMxBlock);
    const i64 rows = task.rows / step * step, cols = task.cols / kMxBlock * kMxBlock;
    whole = {task.row, task.col, rows, cols};
    edges[0] = {task.row, task.col + cols, rows, task.cols - cols};
    edges[1] = {task.row + rows, task.col, task.rows - rows, task.cols};
  }
};

using vc = std::int8_t __attribute__((vector_size(V * 4)));
using vus = std::uint16_t __attribute__((vector_size(V * 4)));

constexpr u32 kPairSizes = 0x7fff7fffu;

// Clears both sign bits. Magnitudes order as integers, with NaN above Inf.
FPQ_INLINE vs sizes_of(vu word) { return vs(word & kPairSizes); }
FPQ_INLINE vs splat16(int x) { return vs{} + std::int16_t(x); }
FPQ_INLINE vu in_both_halves(vu low) { return low | low << 16; }
FPQ_INLINE vf larger_half(vs sizes) { return BF16::high(vu(max(sizes, vs(vu(sizes) << 16)))); }
FPQ_INLINE bool any_nonfinite(vf amax) { return any(vi(amax) >= int(kExponent)); }

// Adding 0x7fff takes zero to the largest signed number, and keeps the other sizes in order.
FPQ_INLINE vs zero_last(vs sizes) { return vs(vus(sizes) + 0x7fff); }

FPQ_INLINE vi add_halves(vs x) { return vi((vu(x) & 0xffffu) + (vu(x) >> 16)); }

// Adds one to each lane of `count` where a < b.
FPQ_INLINE vs count_below(vs count, vs a, vs b) {
#if FPQ_AVX512
  return a < b ? count + 1 : count;
#else
  return count - (a < b);
#endif
}

// The even or the odd lanes of a and b laid end to end.
template <int Odd>
struct EveryOther {
  static constexpr int at(int i) { return 2 * i + Odd; }
};

// Reads V consecutive blocks of N values, so that words[k] has word k of each. With 16 lanes, any
// shuffle of two vectors is one instruction. With fewer, it is cheaper to load 16 bytes at a time.
template <int N>
FPQ_INLINE void read_block_sizes(const char* from, vs* words) {
  if constexpr (V < 16) {
    read_rows(from, N * 2, N / 2, [=](int k, vu word) { words[k] = sizes_of(word); });
  } else {
    vu now[N / 2], next[N / 2];
    for (int k = 0; k < N / 2; ++k) now[k] = vu(sizes_of(load<vu>(from + k * sizeof(vu))));
#pragma GCC unroll 4
    for (int left = N / 2; left > 1; left /= 2) {
      for (int k = 0; k < N / 4; ++k) {
        next[k] = shuffle<EveryOther<0>>(now[2 * k], now[2 * k + 1]);
        next[k + N / 4] = shuffle<EveryOther<1>>(now[2 * k], now[2 * k + 1]);
      }
      for (int k = 0; k < N / 2; ++k) now[k] = next[k];
    }
    for (int k = 0; k < N / 2; ++k) words[k] = vs(now[k]);
  }
}

// For each of V runs of `Words` words, the largest magnitude of its low and of its high halves.
template <int Words>
FPQ_INLINE vu largest_sizes(const char* from) {
  if constexpr (Words == 1) {
    return vu(sizes_of(load<vu>(from)));
  } else {
    const vu a = largest_sizes<Words / 2>(from);
    const vu b = largest_sizes<Words / 2>(from + Words / 2 * sizeof(vu));
    return vu(max(vs(shuffle<EveryOther<0>>(a, b)), vs(shuffle<EveryOther<1>>(a, b))));
  }
}

// The amax of each of V consecutive blocks of N values. It loads as read_block_sizes() does.
template <int N>
FPQ_INLINE vf amax_of_blocks(const char* from) {
  if constexpr (V == 16) return larger_half(vs(largest_sizes<N / 2>(from)));
  constexpr int stride = N * 2;
  vu quads[4];
  for (int j = 0; j < 4; ++j) {
    vs top = sizes_of(load_quads(from + j * stride, 4 * stride));
    for (int at = 16; at < stride; at += 16)
      top = max(top, sizes_of(load_quads(from + j * stride + at, 4 * stride)));
    quads[j] = vu(top);
  }
  transpose_squares(quads);
  return larger_half(max(max(vs(quads[0]), vs(quads[1])), max(vs(quads[2]), vs(quads[3]))));
}

// Fetches `bytes` of each line in turn, from `ahead` bytes past a strip that is being worked on.
class StripAhead {
 public:
  StripAhead(const char* strip, i64 stride, i64 bytes, i64 ahead)
      : strip_(strip), stride_(stride), bytes_(bytes), line_(ahead) {}

  template <int Level = 1>
  FPQ_INLINE void fetch(int bytes) {
    for (int done = 0; done < bytes; done += 128) {
      prefetch<Level>(strip_, line_ + offset_), prefetch<Level>(strip_, line_ + offset_ + 64);
      if ((offset_ += 128) >= bytes_) offset_ = 0, line_ += stride_;
    }
  }

 private:
  const char* strip_;
  i64 stride_, bytes_, line_, offset_ = 0;
};

struct EvenBytes {
  static constexpr std::int8_t at(int i) { return std::int8_t(2 * i); }
};

// Narrows two vectors to signed bytes, saturating. Pass the result through in_order() before use.
FPQ_INLINE vc pack_bytes(vs a, vs b) {
#if FPQ_AVX512
  return vc(_mm512_packs_epi16(__m512i(a), __m512i(b)));
#elif FPQ_AVX2
  return vc(_mm256_packs_epi16(__m256i(a), __m256i(b)));
#elif FPQ_SSE2
  return vc(_mm_packs_epi16(__m128i(a), __m128i(b)));
#else
  const auto clamp = [](vs x) { return vc(max(min(x, splat16(127)), splat16(-128))); };
  return shuffle<EvenBytes>(clamp(a), clamp(b));
#endif
}

// x86 packs each 16 bytes by themselves, which leaves the eighths of a and b interleaved.
FPQ_INLINE vc in_order(vc packed) {
#if FPQ_AVX512
  return vc(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), __m512i(packed)));
#elif FPQ_AVX2
  return vc(_mm256_permute4x64_epi64(__m256i(packed), 0xd8));
#else
  return packed;
#endif
}

FPQ_INLINE bool any_bits(vu x) { return any(x != 0u); }

FPQ_INLINE bool any_below(vb x, std::uint8_t limit) {
#if FPQ_AVX512
  return _mm512_cmplt_epu8_mask(__m512i(x), _mm512_set1_epi8(char(limit)));
#elif FPQ_AVX2
  return _mm256_movemask_epi8(__m256i(x < limit));
#elif FPQ_SSE2
  return _mm_movemask_epi8(__m128i(x < limit));
#else
  return any(vi(x < limit));
#endif
}

// The first or the second half of the lanes of a and b, taken in turn.
template <int Half>
struct Alternate {
  static constexpr int at(int i) { return i % 2 * V + Half * V / 2 + i / 2; }
};

}  // namespace
}  // namespace fpq
