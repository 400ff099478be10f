// The bf16 kernels of `quantize` and `fake_quantize`. Each finds the scales of a few thousand
// values, and then passes those values, which are still in the cache, to a writer.
#pragma once

#include "bf16_codec.hpp"
#include "scale_io.hpp"

namespace fpq {
namespace {

struct Bf16Scratch {
  ScaleArrays arrays;
  alignas(64) char padded_in[V * kMxBlock * 2], padded_out[V * kMxBlock * 4];
  // A task's scale bytes: in order, or one to a lane as write_scales() takes them.
  alignas(64) std::uint8_t scale_bytes[kMaxTaskItems / kNvBlock + kMaxTaskRows + V];
  vu scale_codes[kMaxTaskItems / kNvBlock / V];
  // FP4 codes on their way to a transposed matrix. See Bf16Task::gather_nibbles().
  vu nibbles[kMaxTaskItems / 8 / V];
};
static_assert(sizeof(Bf16Scratch) <= kScratchBytes);

// Runs one task with blocks of N. `out` is the plane that the writer fills.
template <int N, class Writer>
class Bf16Task {
 public:
  Bf16Task(const Job& job, Plane out, Writer writer, void* scratch)
      : job_(job), out_(out), write_(writer), memory_(*static_cast<Bf16Scratch*>(scratch)) {}

  float observed_amax() const { return lane_max(observed_); }

  // For blocks that lie along memory. Returns false, with the work unfinished, at a NaN or Inf.
  __attribute__((noinline)) bool run_along(Rect task) {
    const Plane in = job_.values;
    const Spans spans(job_, task, out_.row_stride == task.cols * Writer::bits / 8);
    const Ahead ahead{spans.ahead(in, 16), spans.ahead(out_, Writer::bits)};
    const i64 blocks = ceil_div<i64>(task.cols, N);
    for (i64 row = task.row; row < task.row + task.rows; row += spans.rows) {
      char* out = out_.data + row * out_.row_stride + task.col * Writer::bits / 8;
      if (!run_span(in.data + row * in.row_stride + task.col * 2, out, spans.items, ahead))
        return false;
      if constexpr (kWritesCodes)
        write_scale_rows(job_.scales, {row, task.col / N, spans.rows, blocks}, memory_.scale_bytes);
    }
    return true;
  }

  // For blocks that lie across memory, in an AlignedPart. Returns as run_along() does.
  __attribute__((noinline)) bool run_across(Rect task) {
    const i64 stride = job_.values.col_stride;
    const int width = int(task.rows), blocks = int(task.cols / N);
    for (int block = 0; block < blocks; ++block) {
      const i64 col = task.col + block * N;
      const char* in = job_.values.data + task.row * 2 + col * stride;
      if (!scale_across(in, stride, width, block, blocks)) return false;
      if constexpr (Writer::bits == 4) {
        gather_nibbles(in, stride, width, block);
      } else {
        char* out = out_.data + task.row * Writer::bits / 8 + col * out_.col_stride;
        for (int k = 0; k < N; ++k)
          write_(in + k * stride, out + k * out_.col_stride, unsigned(width),
                 ScalesByValue{memory_.arrays}, {N * stride, 4 * out_.col_stride});
      }
    }
    if constexpr (Writer::bits == 4) write_nibbles(task);
    if constexpr (kWritesCodes) write_scales(job_, Tile(job_.format, task), memory_.scale_codes);
    return true;
  }

 private:
  static constexpr bool kWritesCodes = Writer::bits <= 8;
  static constexpr int kGroupItems = V * N;

  bool run_span(const char* in, char* out, i64 count, Ahead ahead) {
    std::uint8_t* scale_bytes = memory_.scale_bytes;
    while (count > 0) {
      // What is left after the last whole group of V blocks goes through a zero-padded copy.
      const bool padded = count < kGroupItems;
      const int items =
          padded ? kGroupItems : int(lesser<i64>(kBatchItems, count / kGroupItems * kGroupItems));
      if (padded) {
        std::memset(memory_.padded_in, 0, kGroupItems * 2);
        in = static_cast<char*>(std::memcpy(memory_.padded_in, in, std::size_t(count) * 2));
      }
      if (!scale_along(in, items / N, scale_bytes)) return false;
      write_(in, padded ? memory_.padded_out : out, unsigned(items),
             ScalesByBlock<N>{memory_.arrays}, ahead);
      if (padded) {
        std::memcpy(out, memory_.padded_out, std::size_t(ceil_div<i64>(count * Writer::bits, 8)));
        break;
      }
      in += items * 2, out += items * Writer::bits / 8, scale_bytes += items / N, count -= items;
    }
    return true;
  }

  FPQ_INLINE bool scale_along(const char* in, int blocks, std::uint8_t* scale_bytes) {
    const auto rule = rule_;
    vi top{}, tiny{};
    for (int block = 0; block < blocks; block += V, in += kGroupItems * 2) {
      const vf amax = amax_of_blocks<N>(in);
      const Scale scale = rule(amax);
      top = max(top, vi(amax));
      hold(scale, block);
      if constexpr (kWritesCodes) store_items<1>(scale_bytes + block, scale.code);
      if constexpr (Writer::bits == 8) {
        store(memory_.arrays.offset + block, in_both_halves(write_.offset(scale.code, amax)));
        tiny |= write_.is_tiny(scale.code, amax);
      }
    }
    return finish_scales(top, tiny);
  }

  // Finds the scales of `width` blocks that lie side by side, each number `block` of its row.
  FPQ_INLINE bool scale_across(const char* in, i64 stride, int width, int block, int blocks) {
    const auto rule = rule_;
    vi top{}, tiny{};
    for (int item = 0; item < width; item += 2 * V, in += 4 * V) {
      vs sizes[2] = {};
      const char* line = in;
      for (int k = 0; k < N; k += 2, line += 2 * stride)
        for (int j = 0; j < 2; ++j) sizes[j] = max(sizes[j], sizes_of(load<vu>(line + j * stride)));
      const vu both = vu(max(sizes[0], sizes[1]));
      const vf low_amax = BF16::low(both), high_amax = BF16::high(both);
      const Scale low = rule(low_amax), high = rule(high_amax);
      top = max(top, max(vi(low_amax), vi(high_amax)));
      hold(low, item), hold(high, item + V);
      if constexpr (kWritesCodes) {
        vu* codes = memory_.scale_codes + item / V * blocks + block;
        codes[0] = shuffle<Alternate<0>>(low.code, high.code);
        codes[blocks] = shuffle<Alternate<1>>(low.code, high.code);
      }
      if constexpr (Writer::bits == 8) {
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
    memory_.arrays.has_tiny = any(tiny);
    observed_ = max(observed_, vf(top));
    return !any_nonfinite(vf(top));
  }

  // Packs eight lines of codes into the words that the transposed matrix stores. Vector
  // [group * kRowWords + w] has word w of V rows: even rows in even groups, and odd rows in odd.
  static constexpr int kRowWords = kCrossTaskCols / 8;
  FPQ_INLINE void gather_nibbles(const char* in, i64 stride, int width, int block) {
    const ScalesByValue scales{memory_.arrays};
    for (int w = block * N / 8; w < (block + 1) * N / 8; ++w, in += 8 * stride) {
      for (int item = 0; item < width; item += 2 * V) {
        const Multipliers encode = scales.from(memory_.arrays.encode, unsigned(item));
        vu halves[2] = {};
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k) {
          const char* at = in + k * stride + item * 2;
          prefetch(at, N * stride);
          halves[k / 4] |= NibbleCodes::codes(load<vu>(at), encode) << (k % 4 * 4);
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
};

// Does a task with the bf16 kernels as far as they can, and the rest with general(rect). Both give
// the amax that they saw.
template <int N, class Writer, class General>
float run_bf16_task(const Job& job, Rect task, Plane out, Writer writer, void* scratch,
                    General general) {
  Bf16Task<N, Writer> work(job, out, writer, scratch);
  constexpr int item = greater(1, Writer::bits / 8);
  if (job.values.col_stride == 2 && out.col_stride == item)
    return work.run_along(task) ? work.observed_amax() : general(task);

  const AlignedPart part(task);
  const bool across = job.values.row_stride == 2 && task.rows <= kMaxTaskRows &&
                      task.cols <= kCrossTaskCols &&
                      (Writer::bits == 4 ? out.col_stride : out.row_stride) == item;
  if (!across || !work.run_across(part.whole)) return general(task);
  return greater(work.observed_amax(), greater(general(part.edges[0]), general(part.edges[1])));
}

}  // namespace
}  // namespace fpq
