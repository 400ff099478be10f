// The Python module. It takes raw addresses and trusts them: fpq_kernels/cpu checks every shape.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <optional>

#include "lost_pages.hpp"
#include "plan.hpp"
#include "scale_summary.hpp"
#include "survey.hpp"

namespace nb = nanobind;
using namespace fpq;

namespace {

// The key of stochastic rounding, and the row and column at which the matrix lies in a larger one.
using NoiseFields = std::tuple<u64, i64, i64>;
// The addresses of the codes, the scales and the amax, and whether the amax is an input.
using TargetFields = std::tuple<Address, Address, Address, bool>;
using CellFields = std::array<i64, 4>;
// The addresses of the rows' sums, the columns' and the cells'.
using ErrorArrays = std::array<Address, 3>;
// The addresses of the rows' and the columns' sums, and then of their amaxes.
using ValueArrays = std::array<Address, 4>;

// Taking the GIL back can cost a whole switch interval, far more than a small call.
struct Unlocked {
  explicit Unlocked(const Job& job) {
    if (job.rows * job.cols > 1 << 14) release.emplace();
  }
  std::optional<nb::gil_scoped_release> release;
};

Job with_noise(Job job, const NoiseFields& noise) {
  std::tie(job.random_key, job.first_row, job.first_col) = noise;
  return job;
}

Cells cells_of(const CellFields& f) { return {f[0], f[1], f[2], f[3]}; }

ChannelArrays arrays_of(const ErrorArrays& a) {
  return {pointer<double>(a[0]), pointer<double>(a[1]), nullptr, nullptr, pointer<double>(a[2])};
}

ChannelArrays arrays_of(const ValueArrays& a) {
  return {pointer<double>(a[0]), pointer<double>(a[1]), pointer<float>(a[2]), pointer<float>(a[3]),
          nullptr};
}

// The untransposed matrix of a job.
Rows rows_of(const Job& job, bool columnwise) {
  const Plane& in = job.values;
  return columnwise ? Rows{in.data, in.col_stride, job.cols, job.rows, job.dtype}
                    : Rows{in.data, in.row_stride, job.rows, job.cols, job.dtype};
}

void clear_padding(const Plan& plan, const Job& job) {
  if (plan.padded_scale_bytes)
    std::memset(job.scales.data, 0, std::size_t(plan.padded_scale_bytes));
}

// numpy's own ways to an array's address take ten times as long.
Address address(nb::handle array) {
  if (array.is_none()) return 0;
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const Address first = Address(view.buf);
  PyBuffer_Release(&view);
  return first;
}

// The first write to a large new array otherwise spends most of its time in page faults.
void prefer_huge_pages([[maybe_unused]] Address start, [[maybe_unused]] Address bytes) {
#ifdef MADV_HUGEPAGE
  const Address first = round_up(start, Address(getpagesize()));
  madvise(pointer<void>(first), bytes - (first - start), MADV_HUGEPAGE);
#endif
}

void find_amax(const Plan& plan, Address values, Address amax, int threads) {
  const Unlocked unlocked(plan.job);
  Driver{*plan.kernels, threads}.find_amax(plan.at(values, amax), true);
}

void quantize(const Plan& plan, Address values, Address codes, Address scales, Address amax,
              bool amax_given, const NoiseFields& noise, int threads) {
  const Job job = with_noise(plan.at(values, codes, scales, amax), noise);
  const Unlocked unlocked(job);
  clear_padding(plan, job);
  Driver{*plan.kernels, threads}.quantize(job, amax_given);
}

void quantize_both(const Plan& rowwise, const Plan& columnwise, Address values,
                   const TargetFields& row_target, const TargetFields& column_target,
                   const NoiseFields& noise, int threads) {
  const Unlocked unlocked(rowwise.job);
  const auto bind = [&](const Plan& plan, const TargetFields& to) {
    const Job job = plan.at(values, std::get<0>(to), std::get<1>(to), std::get<2>(to));
    clear_padding(plan, job);
    return with_noise(job, noise);
  };
  Driver{*rowwise.kernels, threads}.quantize_both(
      bind(rowwise, row_target), bind(columnwise, column_target), std::get<3>(row_target),
      std::get<3>(column_target));
}

// `out` has the dtype of the values. A null `amax` stands for the matrix's own.
void fake_quantize(const Plan& plan, Address values, Address out, Pair out_strides, Address amax,
                   const NoiseFields& noise, int threads) {
  Job job = with_noise(plan.at(values, amax), noise);
  job.decoded = {{pointer<char>(out), out_strides[0], out_strides[1]}, job.dtype, false};
  const Unlocked unlocked(job);
  Driver{*plan.kernels, threads}.fake_quantize(job);
}

void dequantize(const Plan& plan, Address values, Address codes, Address scales, Address amax,
                int threads) {
  const Unlocked unlocked(plan.job);
  Driver{*plan.kernels, threads}.dequantize(plan.at(values, codes, scales, amax));
}

void compensate(const Plan& plan, Address values, Address codes, Address scales, Address amax,
                Address spread, int threads) {
  const Unlocked unlocked(plan.job);
  const Job job = plan.at(values, codes, scales, amax);
  Driver{*plan.kernels, threads}.compensate(job, pointer<float>(spread));
}

// A null `amax` stands for the matrix's own, here and in the next four functions.
Measured measure(const Plan& plan, Address values, Address amax, const NoiseFields& noise,
                 int threads) {
  const Unlocked unlocked(plan.job);
  return Driver{*plan.kernels, threads}.measure(with_noise(plan.at(values, amax), noise));
}

void block_sums(const Plan& plan, Address values, Address amax, const NoiseFields& noise,
                std::array<Address, 6> out, int threads) {
  Job job = with_noise(plan.at(values, amax), noise);
  job.blocks = {pointer<float>(out[0]),        pointer<float>(out[1]),  pointer<float>(out[2]),
                pointer<std::uint8_t>(out[3]), pointer<double>(out[4]), pointer<double>(out[5])};
  const Unlocked unlocked(job);
  Driver{*plan.kernels, threads}.measure(job);
}

void block_errors(const Plan& plan, Address values, Address amax, const NoiseFields& noise,
                  Address out, Pair out_strides, int threads) {
  Job job = with_noise(plan.at(values, amax), noise);
  job.block_errors = {pointer<double>(out), out_strides[0] / 8, out_strides[1] / 8};
  const Unlocked unlocked(job);
  Driver{*plan.kernels, threads}.measure(job);
}

void channel_errors(const Plan& plan, Address values, Address amax, const NoiseFields& noise,
                    bool columnwise, const CellFields& cells, const ErrorArrays& out, int threads) {
  const Job job = with_noise(plan.at(values, amax), noise);
  const Unlocked unlocked(job);
  sum_channel_errors({*plan.kernels, threads}, rows_of(job, columnwise), job, columnwise,
                     cells_of(cells), arrays_of(out));
}

// The addresses of `values_out` are null if the values' sums are not wanted.
Measured measure_and_sum_channels(const Plan& plan, Address values, Address amax,
                                  const NoiseFields& noise, bool columnwise,
                                  const CellFields& cells, const ErrorArrays& errors_out,
                                  const ValueArrays& values_out, int threads) {
  const Job job = with_noise(plan.at(values, amax), noise);
  const ChannelArrays value_arrays = arrays_of(values_out);
  const Unlocked unlocked(job);
  return measure_channels({*plan.kernels, threads}, rows_of(job, columnwise), job, columnwise,
                          cells_of(cells), arrays_of(errors_out),
                          values_out[0] ? &value_arrays : nullptr);
}

void channel_values(const std::string& isa, Address values, Pair shape, i64 row_stride,
                    const std::string& dtype, const ValueArrays& out, int threads) {
  const Driver driver{kernels_named(isa), threads};
  const Rows x{pointer<char>(values), row_stride, shape[0], shape[1], dtype_named(dtype)};
  const nb::gil_scoped_release unlocked;
  sum_channel_values(driver, x, arrays_of(out));
}

// Writes the worst blocks' indices and errors. There are at least `count` blocks.
void rank(Address errors, Pair grid, bool by_columns, const CellFields& cells, Address largest,
          i64 count, Address worst_indices, Address worst_errors) {
  const nb::gil_scoped_release unlocked;
  i64 at = 0;
  for (const auto& [error, index] :
       rank_blocks(pointer<double>(errors), grid[0], grid[1], by_columns, cells_of(cells),
                   pointer<double>(largest), count)) {
    pointer<i64>(worst_indices)[at] = index;
    pointer<double>(worst_errors)[at++] = error;
  }
}

// The fields of the Python record ErrorSums that follow its count.
nb::tuple error_fields(const Measured& m) {
  return nb::make_tuple(greater(m.nonfinite, m.nonfinite_decoded), m.xx, m.xq, m.qq, m.error,
                        m.block_ratio, m.held_blocks, m.underflow, m.overflow, m.max_error, m.amax);
}

// For one-byte scales: the least and the largest, two sets of moments, and the packed histogram.
nb::tuple scale_fields(const Measured& m) {
  const ScaleSummary s(m.scale_table, m.histogram);
  const auto fields = [](Moments x) { return nb::make_tuple(x.count, x.mean, x.m2, x.m3, x.m4); };
  return nb::make_tuple(s.size ? float(s.entries[0].scale) : kInf,
                        s.size ? float(s.entries[s.size - 1].scale) : 0.0f,
                        fields(s.moments([](double x) { return x; })),
                        fields(s.moments([](double x) { return x > 0 ? std::log2(x) : 0.0; })),
                        nb::bytes(s.entries, sizeof s.entries[0] * std::size_t(s.size)));
}

ValueSums describe(const std::string& isa, Address values, i64 count, const std::string& dtype,
                   int threads) {
  const Driver driver{kernels_named(isa), threads};
  const DType type = dtype_named(dtype);
  const nb::gil_scoped_release unlocked;
  return driver.describe(pointer<char>(values), count, type);
}

}  // namespace

NB_MODULE(_native, m) {
  using namespace nb::literals;
  // Plans live in Python caches until the process ends.
  nb::set_leak_warnings(false);
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  m.def("address", address, "array"_a.none());
  m.def("prefer_huge_pages", prefer_huge_pages);
  m.def("describe", describe);
  m.def("channel_values", channel_values);
  m.def("rank_blocks", rank);
  m.def("survive_lost_pages", survive_lost_pages);
  m.def("lost_pages", lost_pages);

  nb::class_<Plan>(m, "Plan")
      .def("__init__", make_plan, "isa"_a, "element"_a, "scale_element"_a, "rule"_a, "block"_a,
           "scale_max"_a, "encode_cap"_a, "four_over_six"_a, "search"_a, "hadamard_signs"_a,
           "rht"_a, "stochastic"_a, "amax_per_row"_a, "dtype"_a, "shape"_a, "value_strides"_a,
           "code_strides"_a, "scale_strides"_a, "scale_row_shift"_a, "swizzled"_a,
           "padded_scale_bytes"_a)
      .def("attach", attach)
      .def("weigh", weigh)
      .def("find_amax", find_amax)
      .def("quantize", quantize)
      .def("dequantize", dequantize)
      .def("compensate", compensate)
      .def("quantize_both", quantize_both)
      .def("fake_quantize", fake_quantize)
      .def("measure", measure)
      .def("block_sums", block_sums)
      .def("block_errors", block_errors)
      .def("channel_errors", channel_errors)
      .def("measure_channels", measure_and_sum_channels);

  nb::class_<Measured>(m, "Measured")
      .def("error_fields", error_fields)
      .def("scale_fields", scale_fields)
      .def("histogram",
           [](const Measured& x) { return nb::bytes(x.histogram, sizeof x.histogram); })
      .def("scale_of", [](const Measured& x, std::uint8_t code) { return x.scale_table[code]; })
      .def_ro("scaling_amax", &Measured::scaling_amax)
      .def_ro("flushed_blocks", &Measured::flushed_blocks)
      .def_ro("scale_sum", &Measured::scale_sum)
      .def_ro("scale_squares", &Measured::scale_squares)
      .def_ro("log_sum", &Measured::log_sum)
      .def_ro("log_squares", &Measured::log_squares)
      .def_ro("scale_min", &Measured::scale_min)
      .def_ro("scale_max", &Measured::scale_max);
  nb::class_<ValueSums>(m, "ValueSums")
      .def_ro("count", &ValueSums::count)
      .def_ro("nonfinite", &ValueSums::nonfinite)
      .def_ro("mean", &ValueSums::mean)
      .def_ro("m2", &ValueSums::m2)
      .def_ro("m3", &ValueSums::m3)
      .def_ro("m4", &ValueSums::m4)
      .def_ro("l1", &ValueSums::l1)
      .def_ro("min", &ValueSums::min)
      .def_ro("max", &ValueSums::max)
      .def_ro("least", &ValueSums::least);
}
