// Turns a span of consecutive bf16 values into codes, or into the values that those decode to.
//
// Each *writer* here is called as write(in, out, count, scales, noise, ahead). `count` is a
// multiple of 4 * V, and later input and output are fetched meanwhile. No value is NaN or Inf.
#pragma once

#include "bf16_words.hpp"
#include "random.hpp"

namespace fpq {
namespace {

// The most blocks whose scales are held at once.
constexpr int kHeldScales = kMaxTaskRows;

struct ScaleArrays {
  alignas(64) float encode[kHeldScales], decode[kHeldScales];
  // For MX: what to subtract from both halves of a word, to scale them and add a rounding bias.
  alignas(64) u32 offset[kHeldScales];
  // For stochastic rounding across memory: each row's Noise::start, in the order of `encode`.
  alignas(64) u32 row_keys[kHeldScales];
  // No subtraction can scale some block: it is too near zero, or its scale is no power of two.
  bool needs_product;
};

// The multipliers of the low and the high halves of a vector of words.
struct Multipliers {
  vf low, high;
};

// For a span that runs along blocks of N. Each function is for the vector at value `item`.
template <int N>
struct ScalesByBlock {
  const ScaleArrays& arrays;

  FPQ_INLINE vs offset(unsigned item) const { return vs(splat(arrays.offset[item / N])); }
  FPQ_INLINE Multipliers from(const float* array, unsigned item) const {
    const float* at = array + item / N;
    vf both = splat(at[0]);
    if constexpr (2 * V > N) both = lane_index() < V / 2 ? both : splat(at[1]);
    return {both, both};
  }
};

// For a span in which each value has a block of its own. Of each 2 * V multipliers, the first V
// are for the low halves.
struct ScalesByValue {
  const ScaleArrays& arrays;

  FPQ_INLINE vs offset(unsigned item) const { return load<vs>(arrays.offset + item / 2); }
  FPQ_INLINE Multipliers from(const float* array, unsigned item) const {
    return {load<vf>(array + item), load<vf>(array + item + V)};
  }
};

// The kinds of `noise`. Each gives the bits for the low or the high halves of the vector at `item`.
struct NoNoise {};

struct NoiseAlong {
  Noise lanes;  // which are two columns apart

  FPQ_INLINE vu at(unsigned item, int half) const { return lanes.at(item + unsigned(half)); }
};

struct NoiseAcross {
  const u32* row_keys;
  i64 col;

  FPQ_INLINE vu at(unsigned item, int half) const {
    return Noise{load<vu>(row_keys + item + half * V)}.at(col);
  }
};

template <class Noise>
constexpr bool kIsRandom = !std::is_same_v<Noise, NoNoise>;

// The code of each magnitude of `sizes`, in the low bits of its half.
template <class Noise>
FPQ_INLINE vu codes_of(const Cast& cast, vu sizes, Multipliers encode, Noise noise, unsigned item) {
  const vf low = BF16::low(sizes) * encode.low, high = BF16::high(sizes) * encode.high;
  if constexpr (!kIsRandom<Noise>) return cast.code(low) | cast.code(high) << 16;
  else
    return cast.code_at_random(low, noise.at(item, 0)) |
           cast.code_at_random(high, noise.at(item, 1)) << 16;
}

// How many bytes past the current input and output to fetch.
struct Ahead {
  i64 in, out;

  // For one step of a writer, which reads InBytes and writes OutBytes.
  template <int InBytes, int OutBytes>
  FPQ_INLINE void fetch(const char* from, const char* to) const {
    for (int at = 0; at < InBytes; at += 64) prefetch(from, in + at);
    for (int at = 0; at < OutBytes; at += 64) prefetch(to, out + at);
  }
};

// Writes a byte for each value: the elements of MXFP8 and MXFP6.
class ByteCodes {
 public:
  static constexpr int bits = 8;

  explicit ByteCodes(const Element& element) : cast_(element), element_(element) {}

  // The entry of ScaleArrays::offset for an E8M0 byte, in the low half of each lane. Subtracting it
  // leaves the element's exponent and mantissa, plus just under half of its last place.
  FPQ_INLINE vu offset(vu byte, vf amax) const {
    const u32 bias = u32(element_.bias << 7) + (1u << (6 - element_.mantissa_bits)) - 1;
    return amax > 0.0f ? ((byte << 7) - bias) & 0xffffu : splat(0x4000u);
  }
  FPQ_INLINE vi is_tiny(vu byte, vf amax) const {
    return (amax > 0.0f) & (vi(byte) <= element_.bias + element_.mantissa_bits + 1);
  }

  template <class Scales, class Noise>
  FPQ_INLINE void operator()(const char* in, char* out, unsigned count, Scales scales, Noise noise,
                             Ahead ahead) const {
    const Cast cast = cast_;
    const int mantissa_bits = element_.mantissa_bits, shift = 7 - mantissa_bits;
    const int spare_bits = 8 - element_.bits;
    // Read as a normal number, a value with a subnormal code gives a code in this range.
    const auto below_zero = std::uint8_t(mantissa_bits << mantissa_bits);
    const auto subnormal_range = std::uint8_t((mantissa_bits + 1) << mantissa_bits);
    const vc largest = vc{} + std::int8_t(cast.code(splat(element_.max))[0]);
    // Subnormal codes are the rule in FP6, and the exception in FP8.
    const bool subtracts = !kIsRandom<Noise> && spare_bits == 0 && !scales.arrays.needs_product;

    for (unsigned item = 0; item < count; item += 4 * V, in += 8 * V, out += 4 * V) {
      ahead.fetch<8 * V, 4 * V>(in, out);
      const vu a = load<vu>(in), b = load<vu>(in + 4 * V);
      const auto by_subtraction = [&](vu word, unsigned at) {
        const vs size = sizes_of(word);
        return (size - scales.offset(at) + (size >> shift & 1)) >> shift;
      };
      const auto by_multiplication = [&](vu word, unsigned at) {
        const Multipliers encode = scales.from(scales.arrays.encode, at);
        return vs(codes_of(cast, vu(sizes_of(word)), encode, noise, at));
      };
      vc codes{};
      if (subtracts) codes = pack_bytes(by_subtraction(a, item), by_subtraction(b, item + 2 * V));
      vu signs = vu(pack_bytes(vs(a), vs(b))) & 0x80808080u;
      if (__builtin_expect(subtracts && !any_below(vb(codes) + below_zero, subnormal_range), 1)) {
        codes = min(max(codes, vc{}), largest);
      } else {
        codes = pack_bytes(by_multiplication(a, item), by_multiplication(b, item + 2 * V));
        signs >>= spare_bits;
      }
      store(out, in_order(codes | vc(signs)));
    }
  }

 private:
  Cast cast_;
  Element element_;
};

// Writes four bits for each value: E2M1.
struct NibbleCodes {
  static constexpr int bits = 4;
  Cast cast;

  explicit NibbleCodes(const Element& element) : cast(element) {}

  // The code of each half of `word`, in the low four bits of that half.
  template <class Noise>
  FPQ_INLINE vu codes(vu word, Multipliers encode, Noise noise, unsigned item) const {
    const vu size = vu(sizes_of(word)), signs = word >> 12 & 0x00080008u;
    if constexpr (kIsRandom<Noise>) return codes_of(cast, size, encode, noise, item) | signs;
    // A code is the least of three straight lines, each rounded by adding 2^23. The products are
    // exact, so it does not matter whether they are fused.
    const auto code = [](vf y) {
      y = min(y, splat(6.0f));
      const vf fine = mul_add(y, splat(2.0f), splat(0x1p23f));
      const vf coarse = mul_add(y, splat(0.5f), splat(0x1p23f + 4));
      return min(min(fine, y + (0x1p23f + 2)), coarse);
    };
    const vu low = vu(code(BF16::low(size) * encode.low));
    const vu high = vu(code(BF16::high(size) * encode.high));
    return (low & 0xffffu) | high << 16 | signs;
  }

  template <class Scales, class Noise>
  FPQ_INLINE void operator()(const char* in, char* out, unsigned count, Scales scales, Noise noise,
                             Ahead ahead) const {
    const NibbleCodes self = *this;
    for (unsigned item = 0; item < count; item += 4 * V, in += 8 * V, out += 2 * V) {
      ahead.fetch<8 * V, 2 * V>(in, out);
      const float* encode = scales.arrays.encode;
      const unsigned next = item + 2 * V;
      const vu a = self.codes(load<vu>(in), scales.from(encode, item), noise, item);
      const vu b = self.codes(load<vu>(in + 4 * V), scales.from(encode, next), noise, next);
      const vs pairs = vs(in_order(pack_bytes(vs(a), vs(b))));
      using bytes = std::uint8_t __attribute__((vector_size(V * 2)));
      store(out, __builtin_convertvector(pairs | pairs >> 4, bytes));
    }
  }
};

// Writes what each value decodes to, as a T.
template <class T>
class DecodedValues {
 public:
  using Type = T;
  static constexpr int bits = 8 * T::bytes;

  explicit DecodedValues(const Element& element) : cast_(element) {}

  template <class Scales, class Noise>
  FPQ_INLINE void operator()(const char* in, char* out, unsigned count, Scales scales, Noise noise,
                             Ahead ahead) const {
    const Cast cast = cast_;
    for (unsigned item = 0; item < count; item += 2 * V, in += 4 * V, out += 2 * V * T::bytes) {
      ahead.fetch<4 * V, 2 * V * T::bytes>(in, out);
      const vu word = load<vu>(in), size = vu(sizes_of(word));
      const Multipliers encode = scales.from(scales.arrays.encode, item);
      const Multipliers decode = scales.from(scales.arrays.decode, item);
      const auto round = [&](vf y, [[maybe_unused]] int half) {
        if constexpr (kIsRandom<Noise>) return cast.round_size_at_random(y, noise.at(item, half));
        else return cast.round_size(cast.saturate(y));
      };
      vf low = round(BF16::low(size) * encode.low, 0) * decode.low;
      vf high = round(BF16::high(size) * encode.high, 1) * decode.high;
      if constexpr (std::is_same_v<T, BF16>) {
        store(out, BF16::rounded(low) >> 16 | BF16::rounded(high) | (word & ~kPairSizes));
      } else if constexpr (T::bytes == 2) {
        store(out, T::narrow(low) | T::narrow(high) << 16 | (word & ~kPairSizes));
      } else {
        low = with_sign(low, BF16::low(word)), high = with_sign(high, BF16::high(word));
        store(out, shuffle<Alternate<0>>(vu(low), vu(high)));
        store(out + 4 * V, shuffle<Alternate<1>>(vu(low), vu(high)));
      }
    }
  }

 private:
  Cast cast_;
};

}  // namespace
}  // namespace fpq
