// GPTQ's loop over the columns of one block. fpq_kernels/backend.py describes it.
#pragma once

#include "scales.hpp"
#include "transpose.hpp"

namespace fpq {
namespace {

// Job::values holds fp32 columns, Job::codes a byte for each value, and Job::scales a byte a row.
void compensate(const Job& job, Rect task, const float* spread) {
  const Cast cast(job.format.element);
  const int size = job.format.block_cols;
  float table[256];
  tabulate_scales(job, table);
  for (i64 row = task.row; row < task.row + task.rows; row += V) {
    const std::size_t rows = std::size_t(lesser<i64>(V, task.row + task.rows - row));
    vf scale{}, errors[kMxBlock];
    for (std::size_t r = 0; r < rows; ++r) scale[r] = table[std::uint8_t(job.scales.data[row + r])];
    const vf inverse = keep(scale > 0.0f, min(1.0f / scale, splat(kFloatMax)));
    for (int k = 0; k < size; ++k) {
      char* at = job.values.data + k * job.values.col_stride + row * 4;
      vf x{};
      if (rows == V) x = load<vf>(at);
      else std::memcpy(&x, at, rows * 4);
      for (int j = 0; j < k; ++j) x -= spread[j * size + k] * errors[j];
      const vf element = cast.round(x * inverse);
      errors[k] = x - element * scale;
      std::memcpy(at, errors + k, rows * 4);
      std::uint8_t codes[V];
      const vu sign = vu(element < 0.0f) & 1u << (job.format.element.bits - 1);
      store_items<1>(codes, cast.code(abs(element)) | sign);
      std::memcpy(job.codes.data + k * job.rows + row, codes, rows);
    }
  }
}

}  // namespace
}  // namespace fpq
