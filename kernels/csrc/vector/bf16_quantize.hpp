// The bf16 kernels of `quantize` and `fake_quantize`. Each finds the scales of a few thousand
// values, and then passes those values, which are still in the cache, to a writer.
#pragma once

#include "bf16_codec.hpp"
#include "bf16_sources.hpp"
#include "scale_io.hpp"

namespace fpq {
namespace {

// The items from one staged line to the next. The extra spreads lines over cache sets.
constexpr int kStagedPitch = kMaxTaskRows + 32;

struct Bf16Scratch {
  ScaleArrays arrays;
  alignas(64) char padded_in[V * kFp8Block * 2], padded_out[V * kFp8Block * 4];
  // What bf16_sources.hpp makes of the input, and the decoded values of a transformed strip.
  alignas(64) char staged[kMxBlock * kStagedPitch * 2], largest[kBatchItems * 2];
  alignas(64) char decoded[16 * kStagedPitch * 4];
  // A task's scale bytes: in order, or one to a lane as write_scales() takes them.
  alignas(64) std::uint8_t scale_bytes[kMaxTaskItems / kNvBlock + kMaxTaskRows + V];
  vu scale_codes[kMaxTaskItems / kNvBlock / V];
  // FP4 codes on their way to a transposed matrix. See Bf16Task::gather_nibbles().
  vu nibbles[kMaxTaskItems / 8 / V];
};
static_assert(sizeof(Bf16Scratch) <= kScratchBytes);

// Whether a Bf16Task can give a job's bytes, if its memory suits it.
inline bool suits_bf16_task(const Job& job) {
  const Format& f = job.format;
  if (job.dtype == DType::fp16)
    return has_usual_scales(job) && f.block_cols == kMxBlock && f.block_rows == 1 && !f.rht &&
           !f.stochastic;
  return job.dtype == DType::bf16 && (has_usual_scales(job) || f.block_cols == kFp8Block);
}

// Runs one task with blocks of N. `out` is the plane that the writer fills.
template <int N, class Writer>
class Bf16Task {
 public:
  Bf16Task(const Job& job, Plane out, Writer writer, void* scratch)
      : job_(job), out_(out), write_(writer), memory_(*static_cast<Bf16Scratch*>(scratch)) {}

  float observed_amax() const { return is_fp16() ? fp16_amax() : lane_max(observed_); }

  // For blocks that lie along memory. Returns false, with the work unfinished, at a NaN or Inf.
  __attribute__((noinline)) bool run_along(Rect task) {
    const Plane in = job_.values;
    const Spans spans(job_, task, out_.row_stride == task.cols * Writer::bits / 8);
    const int height = job_.format.block_rows;
    const Ahead ahead = height > 1 ? Ahead{kTileBatch * 2, kTileBatch * Writer::bits / 8}
                                   : Ahead{spans.ahead(in, 16), spans.ahead(out_, Writer::bits)};
    const i64 blocks = ceil_div<i64>(task.cols, N), end = task.row + task.rows;
    for (i64 row = task.row; row < end; row += spans.rows * height) {
      const int lines = int(lesser<i64>(height, end - row));
      if (!run_spans(row, task.col, lines, spans.items, ahead)) return false;
      for (int line = 0; kWritesCodes && line < (N == kFp8Block ? 1 : lines); ++line)
        (N == kFp8Block ? write_fp32_scale_rows : write_scale_rows)(
            job_.scales, {row + line, task.col / N, spans.rows, blocks}, memory_.scale_bytes);
    }
    return fp16_amax() < kInf;
  }

  // For blocks that lie across memory, in an AlignedPart. Returns as run_along() does.
  __attribute__((noinline)) bool run_across(Rect task) {
    const int width = int(task.rows), blocks = int(task.cols / N);
    u32* keys = memory_.arrays.row_keys;
    for (int item = 0; job_.format.stochastic && item < width; item += V)
      store(keys + item,
            Noise::from(job_, task.row + item / (2 * V) * (2 * V) + item / V % 2, 0, 2));
    for (int block = 0; block < blocks; ++block) {
      const i64 col = task.col + block * N;
      const Lines in = strip_at(task.row, col, width);
      if (!scale_across(in, width, block, blocks)) return false;
      if (job_.format.rht && lane_max(observed_) > kModerate) return false;
      if (job_.format.stochastic)
        write_strip(in, task, block, [=](int k) { return NoiseAcross{keys, col + k}; });
      else write_strip(in, task, block, [](int) { return NoNoise{}; });
    }
    if constexpr (Writer::bits == 4) write_nibbles(task);
    if constexpr (kWritesCodes) write_scales(job_, Tile(job_.format, task), memory_.scale_codes);
    return fp16_amax() < kInf;
  }

 private:
  static constexpr bool kWritesCodes = Writer::bits <= 8;
  static constexpr bool kSubtracts = Writer::bits == 8 && N == kMxBlock;
  static constexpr int kGroupItems = V * N, kScaleBytes = N == kFp8Block ? 4 : 1;
  // How many values of each row of some square blocks have their scales found together.
  static constexpr int kTileBatch = greater(kGroupItems, 512);

  bool is_fp16() const { return N == kMxBlock && job_.dtype == DType::fp16; }
  float fp16_amax() const { return FP16::low(splat(u32(lane_max(fp16_top_))))[0]; }

  // Runs a span or, for square blocks, the spans of the `lines` rows that share their scales.
  bool run_spans(i64 row, i64 col, int lines, i64 count, Ahead ahead) {
    const int batch = job_.format.block_rows > 1 ? kTileBatch : kBatchItems;
    for (i64 done = 0; done < count;) {
      // What is left after the last whole group of V blocks goes through a zero-padded copy.
      const i64 left = count - done, first = col + done;
      const bool padded = left < kGroupItems;
      const int items = int(lesser<i64>(batch, greater<i64>(left / kGroupItems, 1) * kGroupItems));
      const Lines all{job_.values.data + row * job_.values.row_stride + first * 2,
                      job_.values.row_stride};
      const auto line_at = [&](int line) {
        if (!padded) return all[line];
        std::memset(memory_.padded_in, 0, kGroupItems * 2);
        std::memcpy(memory_.padded_in, all[line], std::size_t(left) * 2);
        return static_cast<const char*>(memory_.padded_in);
      };
      const char* in = line_at(0);
      if (is_fp16()) {
        fp16_top_ = max(fp16_top_, narrow_to_odd(in, memory_.staged, items, ahead.in));
        in = memory_.staged;
      }
      if (lines > 1 && !padded) largest_of_lines(all, lines, items, memory_.largest);
      for (int line = 0; lines > 1 && padded && line < lines; ++line) {
        const char* next = line_at(line);
        largest_of_lines({next, line ? memory_.largest - next : 0}, 2, items, memory_.largest);
      }
      std::uint8_t* scale_bytes = memory_.scale_bytes + done / N * kScaleBytes;
      if (!scale_along(lines > 1 ? memory_.largest : in, items / N, scale_bytes)) return false;

      for (int line = 0; line < lines; ++line) {
        char* out = out_.data + (row + line) * out_.row_stride + first * Writer::bits / 8;
        write_span(lines > 1 ? line_at(line) : in, padded ? memory_.padded_out : out,
                   {row + line, first, 1, items}, is_fp16() ? Ahead{0, ahead.out} : ahead);
        if (padded)
          std::memcpy(out, memory_.padded_out, std::size_t(ceil_div<i64>(left * Writer::bits, 8)));
      }
      done += items;
    }
    return true;
  }

  FPQ_INLINE void write_span(const char* in, char* out, Rect place, Ahead ahead) const {
    const ScalesByBlock<N> scales{memory_.arrays};
    if (N != kFp8Block && job_.format.stochastic) {
      const NoiseAlong noise{Noise::from(job_, place.row, place.col, 0, 2)};
      write_(in, out, unsigned(place.cols), scales, noise, ahead);
    } else {
      write_(in, out, unsigned(place.cols), scales, NoNoise{}, ahead);
    }
  }

  // The N lines of what is quantized, for `width` blocks that lie side by side.
  Lines strip_at(i64 row, i64 col, int width) {
    const i64 stride = job_.values.col_stride;
    const Lines in{job_.values.data + row * 2 + col * stride, stride};
    if (!job_.format.rht && !is_fp16()) return in;
    constexpr int pitch = kStagedPitch * 2;
    for (int k = 0; is_fp16() && k < N; ++k)
      fp16_top_ =
          max(fp16_top_, narrow_to_odd(in[k], memory_.staged + k * pitch, width, 4 * stride));
    for (int k = 0; job_.format.rht && k < N; k += 16)
      rotate_lines(job_.format.hadamard_signs, {in[k], stride}, width, memory_.staged + k * pitch,
                   pitch);
    return {memory_.staged, pitch};
  }

  // noise_of(k) is the noise of the strip's line k.
  template <class NoiseOf>
  __attribute__((noinline)) void write_strip(Lines in, Rect task, int block, NoiseOf noise_of) {
    const ScalesByValue scales{memory_.arrays};
    const int width = int(task.rows);
    if constexpr (Writer::bits == 4) {
      gather_nibbles(in, width, block, noise_of);
    } else {
      const i64 stride = out_.col_stride, ahead = in.first == memory_.staged ? 0 : N * in.stride;
      char* out = out_.data + task.row * Writer::bits / 8 + (task.col + block * N) * stride;
      if constexpr (!kWritesCodes) {
        constexpr int pitch = kStagedPitch * 4;
        const DecodedValues<FP32> decode(job_.format.element);
        for (int k = 0; job_.format.rht && k < N; ++k) {
          decode(in[k], memory_.decoded + k % 16 * pitch, unsigned(width), scales, noise_of(k), {});
          if (k % 16 == 15)
            unrotate_lines<typename Writer::Type>(job_.format.hadamard_signs,
                                                  {memory_.decoded, pitch}, width,
                                                  out + (k - 15) * stride, stride);
        }
        if (job_.format.rht) return;
      }
      for (int k = 0; k < N; ++k)
        write_(in[k], out + k * stride, unsigned(width), scales, noise_of(k), {ahead, 4 * stride});
    }
  }

  FPQ_INLINE bool scale_along(const char* in, int blocks, std::uint8_t* scale_bytes) {
    const auto rule = rule_;
    vi top{}, tiny{};
    for (int block = 0; block < blocks; block += V, in += kGroupItems * 2) {
      const vf amax = amax_of_blocks<N>(in);
      const Scale scale = rule(amax);
      top = max(top, vi(amax));
      hold(scale, block);
      if constexpr (kWritesCodes)
        store_items<kScaleBytes>(scale_bytes + block * kScaleBytes, scale.code);
      if constexpr (kSubtracts) {
        store(memory_.arrays.offset + block, in_both_halves(write_.offset(scale.code, amax)));
        tiny |= write_.is_tiny(scale.code, amax);
      }
    }
    return finish_scales(top, tiny);
  }

  // Finds the scales of `width` blocks that lie side by side, each number `block` of its row.
  FPQ_INLINE bool scale_across(Lines in, int width, int block, int blocks) {
    const auto rule = rule_;
    vi top{}, tiny{};
    largest_of_lines(in, N, width, memory_.largest);
    if (job_.format.block_rows > 1) share_largest<N>(memory_.largest, width);
    for (int item = 0; item < width; item += 2 * V) {
      const vu both = load<vu>(memory_.largest + item * 2);
      const vf low_amax = BF16::low(both), high_amax = BF16::high(both);
      const Scale low = rule(low_amax), high = rule(high_amax);
      top = max(top, max(vi(low_amax), vi(high_amax)));
      hold(low, item), hold(high, item + V);
      if constexpr (kWritesCodes) {
        vu* codes = memory_.scale_codes + item / V * blocks + block;
        codes[0] = shuffle<Alternate<0>>(low.code, high.code);
        codes[blocks] = shuffle<Alternate<1>>(low.code, high.code);
      }
      if constexpr (kSubtracts) {
        store(memory_.arrays.offset + item / 2,
              write_.offset(low.code, low_amax) | write_.offset(high.code, high_amax) << 16);
        tiny |= write_.is_tiny(low.code, low_amax) | write_.is_tiny(high.code, high_amax);
      }
    }
    return finish_scales(top, tiny);
  }

  FPQ_INLINE void hold(const Scale& scale, int at) {
    store(memory_.arrays.encode + at, scale.encode);
    if constexpr (!kWritesCodes) store(memory_.arrays.decode + at, scale.decode);
  }

  FPQ_INLINE bool finish_scales(vi top, vi tiny) {
    memory_.arrays.needs_product = !kSubtracts || any(tiny);
    observed_ = max(observed_, vf(top));
    return !any_nonfinite(vf(top));
  }

  // Packs eight lines of codes into the words that the transposed matrix stores. Vector
  // [group * kRowWords + w] has word w of V rows: even rows in even groups, and odd rows in odd.
  static constexpr int kRowWords = kCrossTaskCols / 8;
  template <class NoiseOf>
  FPQ_INLINE void gather_nibbles(Lines in, int width, int block, NoiseOf noise_of) {
    const ScalesByValue scales{memory_.arrays};
    const NibbleCodes writer = write_;
    const i64 ahead = in.first == memory_.staged ? 0 : N * in.stride;
    for (int first = 0, w = block * N / 8; first < N; first += 8, ++w) {
      for (int item = 0; item < width; item += 2 * V) {
        const Multipliers encode = scales.from(memory_.arrays.encode, unsigned(item));
        vu halves[2] = {};
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k) {
          const char* at = in[first + k] + item * 2;
          prefetch(at, ahead);
          halves[k / 4] |= writer.codes(load<vu>(at), encode, noise_of(first + k), unsigned(item))
                           << (k % 4 * 4);
        }
        vu* words = memory_.nibbles + item / V * kRowWords + w;
        words[0] = (halves[0] & 0xffffu) | halves[1] << 16;
        words[kRowWords] = halves[0] >> 16 | (halves[1] & 0xffff0000u);
      }
    }
  }

  void write_nibbles(Rect task) {
    const int words = int(task.cols / 8);
    const i64 stride = out_.row_stride;
    for (int group = 0; group < task.rows / V; ++group) {
      const vu* from = memory_.nibbles + group * kRowWords;
      char* out = out_.data + (task.row + group / 2 * 2 * V + group % 2) * stride + task.col / 2;
      int w = 0;
      for (; w + V <= words; w += V)
        read_rows(reinterpret_cast<const char*>(from + w), sizeof(vu), V,
                  [&](int row, vu line) { store(out + 2 * row * stride + w * 4, line); });
      write_rows(out + w * 4, 2 * stride, words - w, [&](int i) { return from[w + i]; });
    }
  }

  const Job& job_;
  const Plane out_;
  const Writer write_;
  const decltype(scale_rule<N>(job_)) rule_ = scale_rule<N>(job_);
  Bf16Scratch& memory_;
  vf observed_{};
  vs fp16_top_{};
};

// Does a task with the bf16 kernels as far as they can, and the rest with general(rect). Both give
// the amax that they saw.
template <int N, class Writer, class General>
float run_bf16_task(const Job& job, Rect task, Plane out, Writer writer, void* scratch,
                    General general) {
  Bf16Task<N, Writer> work(job, out, writer, scratch);
  constexpr int item = greater(1, Writer::bits / 8);
  if (job.values.col_stride == 2 && out.col_stride == item && !job.format.rht)
    return work.run_along(task) ? work.observed_amax() : general(task);
  if constexpr (N != kFp8Block) {
    const AlignedPart part(task);
    const bool across = job.values.row_stride == 2 && task.rows <= kMaxTaskRows &&
                        task.cols <= kCrossTaskCols &&
                        (Writer::bits == 4 ? out.col_stride : out.row_stride) == item;
    if (across && work.run_across(part.whole))
      return greater(work.observed_amax(), greater(general(part.edges[0]), general(part.edges[1])));
  }
  return general(task);
}

}  // namespace
}  // namespace fpq
