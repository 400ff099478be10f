// Turns what the bf16 kernels cannot read as it is into bf16 values with the same codes or scales.
#pragma once

#include "bf16_words.hpp"
#include "hadamard.hpp"

namespace fpq {
namespace {

// Some lines of 16-bit values.
struct Lines {
  const char* first;
  i64 stride;

  FPQ_INLINE const char* operator[](i64 line) const { return first + line * stride; }
};

// Rounds fp16 values to bf16, and sets the last bit of any that changed. A power of two then scales
// each to the same code as the original. Returns the largest fp16 size in each lane.
inline vs narrow_to_odd(const char* in, char* out, int count, i64 ahead) {
  vs top{};
  for (int at = 0; at < count * 2; at += sizeof(vu)) {
    prefetch(in, at + ahead);
    const vu word = load<vu>(in + at);
    const vs size = sizes_of(word);
    top = max(top, size);
    vu narrow = vu((((size | ((size & 7) + 7)) >> 3) + (112 << 7)) & (size != 0));
    if (__builtin_expect(any_bits(vu(zero_last(size) < zero_last(splat16(0x400)))), 0)) {
      const auto odd = [](vf x) { return bits(x) | ((bits(x) & 0xffffu) + 0xffffu); };
      narrow = odd(FP16::low(vu(size))) >> 16 | (odd(FP16::high(vu(size))) & 0xffff0000u);
    }
    store(out + at, narrow | (word & ~kPairSizes));
  }
  return top;
}

// Writes the largest size in each column of some lines.
inline void largest_of_lines(Lines in, int lines, int count, char* out) {
  for (int at = 0; at < count * 2; at += 2 * sizeof(vu)) {
    vs tops[2] = {};
    for (int line = 0; line < lines; ++line)
      for (int j = 0; j < 2; ++j)
        tops[j] = max(tops[j], sizes_of(load<vu>(in[line] + at + j * sizeof(vu))));
    store(out + at, tops[0]), store(out + at + sizeof(vu), tops[1]);
  }
}

// Gives each run of N sizes its largest.
template <int N>
void share_largest(char* sizes, int count) {
  for (char* run = sizes; run < sizes + count * 2; run += N * 2) {
    std::int16_t top = 0;
    for (int k = 0; k < N; ++k) top = greater(top, load<std::int16_t>(run + 2 * k));
    for (int k = 0; k < N; ++k) store(run + 2 * k, top);
  }
}

// A cache line from each of 16 lines. Lines often share a cache set, so each is read only once.
struct Patch {
  static constexpr int kBytes = 64, kWords = kBytes / sizeof(vu);
  vu words[kWords][16];

  FPQ_INLINE Patch(const vu* flips, Lines in) {
    for (int i = 0; i < 16; ++i)
      for (int j = 0; j < kWords; ++j) words[j][i] = load<vu>(in[i] + j * sizeof(vu)) ^ flips[i];
  }
};

// What gives both halves of a word the transform's sign for each line.
struct Flips {
  vu of[16];

  explicit Flips(const float* signs) {
    for (int i = 0; i < 16; ++i) of[i] = splat(signs[i] < 0 ? ~kPairSizes : 0u);
  }
};

// Writes the Hadamard transform down 16 lines, as bf16. That has so few bits that dividing last
// changes no rounding. What overflows becomes Inf or NaN.
inline void rotate_lines(const float* signs, Lines in, int count, char* out, i64 out_stride) {
  const Flips flips(signs);
  const auto rounded = [](vf w) {
    const vu x = bits(mul_add(w, splat(0.25f), vf{}));
    return x + 0x7fffu + (x >> 16 & 1u);
  };
  StripAhead ahead(in.first, in.stride, count * 2, 16 * in.stride);
  for (int at = 0; at < count * 2; at += Patch::kBytes) {
    const Patch patch(flips.of, {in.first + at, in.stride});
    for (int j = 0; j < Patch::kWords; ++j) {
      vu lows[16];
      ahead.fetch<2>(8 * sizeof(vu));
      hadamard([&](int i) { return BF16::low(patch.words[j][i]); },
               [&](int i, vf w) { lows[i] = rounded(w) >> 16; });
      ahead.fetch<2>(8 * sizeof(vu));
      hadamard([&](int i) { return BF16::high(patch.words[j][i]); },
               [&](int i, vf w) {
                 store(out + i * out_stride + at + j * sizeof(vu),
                       lows[i] | (rounded(w) & 0xffff0000u));
               });
    }
  }
}

// The amax of that transform, for an AlignedPart. Rounding keeps order, so it comes last.
inline float rotated_amax(const Job& job, Rect task) {
  const i64 stride = job.values.col_stride;
  const Flips flips(job.format.hadamard_signs);
  vi tops[2] = {};
  const auto raise = [&](int i, vf w) { tops[i / 8] = max(tops[i / 8], vi(abs(w))); };
  for (i64 col = task.col; col < task.col + task.cols; col += 16) {
    const char* strip = job.values.data + col * stride + task.row * 2;
    StripAhead ahead(strip, stride, task.rows * 2, 16 * stride);
    for (i64 at = 0; at < task.rows * 2; at += Patch::kBytes) {
      const Patch patch(flips.of, {strip + at, stride});
      for (const auto& words : patch.words) {
        ahead.fetch<2>(8 * sizeof(vu));
        hadamard([&](int i) { return BF16::low(words[i]); }, raise);
        ahead.fetch<2>(8 * sizeof(vu));
        hadamard([&](int i) { return BF16::high(words[i]); }, raise);
      }
    }
  }
  const u32 top = u32(lane_max(max(tops[0], tops[1])));
  return top >= kExponent ? kInf : from_bits(BF16::rounded(splat(from_bits(top) / 4))[0]);
}

// Undoes the transform of 16 lines of fp32 values, and writes them as a T.
template <class T>
void unrotate_lines(const float* signs, Lines in, int count, char* out, i64 out_stride) {
  for (int item = 0; item < count; item += V) {
    char* column = out + item * T::bytes;
    unrotate_moderate(
        signs, [&](int i) { return load<vf>(in[i] + item * 4); },
        [&](int i, vf x) {
          const vu items = std::is_same_v<T, BF16> ? BF16::rounded(x) >> 16 : T::narrow(x);
          store_items<T::bytes>(column + i * out_stride, items);
        });
  }
}

}  // namespace
}  // namespace fpq
