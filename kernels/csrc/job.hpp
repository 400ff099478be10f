// The plain records that pass between the driver and the vector kernels.
//
// Every matrix here is *oriented*: blocks run along its rows. Columnwise quantization is the same
// job with the strides swapped.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fpq {

using i64 = std::int64_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

enum class DType { bf16, fp16, fp32 };
// `table` is for stored tensors only: a scale byte indexes the values of Stored::scale_table.
enum class ScaleRule { rceil, floor, ceil, even, two_level, fp32, fp32_pow2, table };
enum class FourOverSix { off, mae, mse };

struct Element {
  int bits, mantissa_bits, bias;
  float max;
  u32 nan_code;  // what NaN is cast to
  bool has_inf;
};

struct Format {
  Element element, scale_element;  // the second is for two_level only
  ScaleRule rule;
  int block_rows;
  int block_cols;    // 0: the whole row
  float scale_max;   // two_level: the block scale that the tensor's amax maps to
  float encode_cap;  // fp32 scales: replaces a multiplier that overflows
  FourOverSix four_over_six;
  bool search;  // FP4 only: try the scales around the usual one
  bool rht, stochastic;
  float hadamard_signs[16];
};

// Strides count bytes.
struct Plane {
  char* data;
  i64 row_stride, col_stride;
};

// Row r and block b have their scale at row_offset(r) + col_offset(b): see vector/scale_io.hpp.
struct ScalePlane {
  char* data;
  i64 row_stride, col_stride;  // swizzled: row_stride spans 128 rows and col_stride is unused
  int row_shift;               // 2^row_shift rows share one stored scale
  bool swizzled;
};

// Optional results of `measure`: row-major arrays with an entry per block.
struct BlockArrays {
  float *scale_inv, *amax, *least;
  std::uint8_t* scale_code;
  double *error, *signal;
};

// An optional result of `measure`: each block's squared error. Strides count items.
struct BlockErrors {
  double* data;
  i64 row_stride, col_stride;
};

// Where `fake_quantize` writes. The dtype is the input's, or fp32.
struct Decoded {
  Plane plane;
  DType dtype;
  bool finite_only;  // NaN and Inf are read as zero, as `measure` reads them
};

// A tensor that was quantized elsewhere. Job::codes and Job::scales hold it, and `measure` compares
// it with Job::values instead of quantizing them.
struct Stored {
  bool present;
  bool plain;  // the codes are values of `plain_dtype`, and there are no scales
  DType plain_dtype;
  bool alone;  // there is no original: Job::values is the tensor's own decoding
  const float* scale_table;
  const float* column_factors;  // unless null, decoded values are multiplied by these
};

struct Job {
  Format format;
  i64 rows, cols;
  DType dtype;
  Plane values, codes;
  ScalePlane scales;
  float* amax;  // what two_level and whole-row scales are derived from
  bool amax_per_row;
  const float* column_weights;  // unless null, the search weighs each column's error by these
  u64 random_key;
  i64 first_row, first_col;  // where this matrix lies in a larger one, for stochastic rounding
  Stored stored;
  Decoded decoded;
  BlockArrays blocks;
  BlockErrors block_errors;
  u64* histogram;  // kHistogramBins counters
};

struct Rect {
  i64 row, col, rows, cols;
};

// Scale codes, or the top bits of the scale itself where a code alone does not give its value.
constexpr int kHistogramBins = 1024;
constexpr int kHistogramShift = 21;

// What one task of `measure` found. x is the input and q its decoded value.
struct ErrorSums {
  double xx, xq, qq, error, block_ratio, max_error;
  double scale_sum, scale_squares, log_sum, log_squares, scale_min, scale_max;
  i64 nonfinite, nonfinite_decoded, underflow, overflow, held_blocks, flushed_blocks;
  float amax;
};

// m2, m3 and m4 are sums of powers of (x - mean).
struct ValueSums {
  i64 count, nonfinite;
  double mean, m2, m3, m4, l1;
  float min, max, least;
};

// A task holds at most this many rows, so that per-row state fits in scratch memory.
constexpr int kMaxTaskRows = 1024;
// Where blocks lie across memory, a task holds this many columns, unless it needs whole rows.
constexpr int kCrossTaskCols = 256;
// The most values in a task that does not need whole rows.
constexpr int kMaxTaskItems = kMaxTaskRows * kCrossTaskCols;
constexpr std::size_t kScratchBytes = std::size_t{1} << 20;

// Where the channel sums of some rows go. Row figures are overwritten, and column figures are added
// to. The amaxes are null for sums of errors.
struct LineSums {
  double *row_squares, *col_squares;
  float *row_amax, *col_amax;
};

// Some rows of a matrix, with their items side by side, and where their sums go.
struct LinePiece : LineSums {
  const char* values;
  i64 row_stride;
  DType dtype;
  int rows, cols;
  const float* decoded;  // unless null, errors are summed instead of values, and no amax is found
};
constexpr int kLinePieceCols = 1024;
// The items from one row of LinePiece::decoded to the next. The extra spreads rows over cache sets.
constexpr int kDecodedPitch = kLinePieceCols + 16;
// After a task's scratch memory there is room for the decoded values of one row of any blocks.
constexpr std::size_t kDecodedBytes = 128 * kDecodedPitch * sizeof(float);

// One instruction set's kernels. Each call does one task on one thread.
struct Kernels {
  float (*dense_amax)(const char* data, i64 count, DType);  // NaN if there is one
  float (*amax)(const Job&, Rect, bool finite_only, float* per_row, void* scratch);
  float (*quantize)(const Job&, Rect, void* scratch);  // returns the observed amax
  void (*dequantize)(const Job&, Rect, void* scratch);
  void (*fake_quantize)(const Job&, Rect, void* scratch);
  ErrorSums (*measure)(const Job&, Rect, void* scratch);
  // For a job that is_common_bf16() with its blocks along memory: measures a task no wider than a
  // LinePiece, and sums its lines' errors and, unless null, values. Returns false, and has changed
  // no column's figures, if the task holds anything out of the ordinary.
  bool (*measure_lines)(const Job&, Rect, const LineSums& errors, const LineSums* values,
                        ErrorSums&, void* scratch);
  ValueSums (*describe)(const char* data, i64 count, DType);
  void (*sum_lines)(const LinePiece&);
  void (*tabulate_scales)(const Job&, float* table);
  void (*compensate)(const Job&, Rect, const float* spread);
};

// Functions in shared headers have internal linkage: otherwise the linker could hand an AVX-512
// copy to code that must run on any processor.
namespace {

template <class T>
constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T greater(T a, T b) {
  return a > b ? a : b;
}
template <class T>
constexpr T ceil_div(T n, T d) {
  return (n + d - 1) / d;
}
template <class T>
constexpr T round_up(T n, T d) {
  return ceil_div(n, d) * d;
}
constexpr i64 magnitude(i64 n) { return n < 0 ? -n : n; }
constexpr int item_bytes(DType dtype) { return dtype == DType::fp32 ? 4 : 2; }

constexpr Rect transposed(Rect r) { return {r.col, r.row, r.cols, r.rows}; }

constexpr float kInf = __builtin_inff();
constexpr float kFloatMax = __FLT_MAX__;

// Whether memory is best walked along the blocks, as opposed to across them.
constexpr bool along_rows(const Plane& p) {
  return magnitude(p.col_stride) <= magnitude(p.row_stride);
}

// Whether the scale statistics need more than a histogram of scale codes.
constexpr bool has_free_scales(const Job& job) {
  return job.amax_per_row || job.format.rule == ScaleRule::fp32 ||
         job.format.rule == ScaleRule::fp32_pow2;
}

// In the bf16 kernels, the length of a block also selects its scale rule.
constexpr int kMxBlock = 32, kNvBlock = 16, kFp8Block = 128;

// Whether each block takes the usual MX or NVFP4 scale for its amax.
inline bool has_usual_scales(const Job& job) {
  const Format& f = job.format;
  if (job.stored.present || has_free_scales(job) || f.search || f.four_over_six != FourOverSix::off)
    return false;
  if (f.rule != ScaleRule::two_level) return f.block_cols == kMxBlock;
  // Within this range, every multiplier of a block that is not flushed is a normal number.
  const float amax = *job.amax, least = f.scale_max > 448 ? 0x1p-74f : 0x1p-90f;
  return f.block_cols == kNvBlock && (amax == 0 || (amax >= least && amax <= 0x1p100f));
}

// Whether a job is on bf16 under such scales, and each block is a run of one row, rounded to
// nearest.
inline bool is_common_bf16(const Job& job) {
  const Format& f = job.format;
  return job.dtype == DType::bf16 && has_usual_scales(job) && f.block_rows == 1 && !f.rht &&
         !f.stochastic;
}

}  // namespace
}  // namespace fpq
