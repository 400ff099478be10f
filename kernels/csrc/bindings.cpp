// The Python module. It takes raw addresses and trusts them: fpq_kernels/cpu checks every shape.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <tuple>

#include "driver.hpp"
#include "lost_pages.hpp"

namespace nb = nanobind;
using namespace fpq;

namespace {

using Address = std::uintptr_t;
using Pair = std::array<i64, 2>;
using ElementFields = std::tuple<int, int, int, float, u32, bool>;

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  int index = 0;
  for (const char* candidate : names) {
    if (name == candidate) return Enum(index);
    ++index;
  }
  throw std::invalid_argument("the C++ kernels do not know '" + name + "'");
}

DType dtype_named(const std::string& name) {
  return named<DType>(name, {"bfloat16", "float16", "float32"});
}

const Kernels& kernels_named(const std::string& name) {
  static const std::vector<InstructionSet> sets = instruction_sets();
  for (const InstructionSet& set : sets)
    if (set.name == name) return *set.kernels;
  throw std::invalid_argument("this processor cannot run '" + name + "'");
}

Element element_of(const ElementFields& fields) {
  return std::apply([](auto... field) { return Element{field...}; }, fields);
}

// Everything about a call but its addresses, so that a repeated call costs little.
struct Plan {
  const Kernels* kernels;
  Job job;

  Job at(Address values, Address amax) const {
    Job bound = job;
    bound.values.data = pointer<char>(values);
    bound.amax = pointer<float>(amax);
    return bound;
  }
};

// Taking the GIL back can cost a whole switch interval, far more than a small call.
struct Unlocked {
  explicit Unlocked(const Job& job) {
    if (job.rows * job.cols > 1 << 14) release.emplace();
  }
  std::optional<nb::gil_scoped_release> release;
};

void make_plan(Plan* self, const std::string& isa, const ElementFields& element,
               const ElementFields& scale_element, const std::string& rule, Pair block,
               float scale_max, float encode_cap, const std::string& four_over_six,
               u32 hadamard_signs, bool rht, bool stochastic, bool amax_per_row,
               const std::string& dtype, Pair shape, Pair value_strides, Pair code_strides,
               Pair scale_strides, int scale_row_shift, bool swizzled) {
  Job job{};
  job.format = {element_of(element),
                element_of(scale_element),
                named<ScaleRule>(
                    rule, {"rceil", "floor", "ceil", "even", "two_level", "fp32", "pow2", "table"}),
                int(block[0]),
                int(block[1]),
                scale_max,
                encode_cap,
                named<FourOverSix>(four_over_six, {"", "mae", "mse"}),
                rht,
                stochastic,
                {}};
  for (int i = 0; i < 16; ++i) job.format.hadamard_signs[i] = hadamard_signs >> i & 1 ? -1 : 1;
  job.rows = shape[0];
  job.cols = shape[1];
  job.dtype = dtype_named(dtype);
  job.values = {nullptr, value_strides[0], value_strides[1]};
  job.codes = {nullptr, code_strides[0], code_strides[1]};
  job.scales = {nullptr, scale_strides[0], scale_strides[1], scale_row_shift, swizzled};
  job.amax_per_row = amax_per_row;
  new (self) Plan{&kernels_named(isa), job};
}

// Makes the plan one for the stored tensor at these addresses.
void attach(Plan& plan, Address codes, Address scales, Address scale_table, Address column_factors,
            const std::string& plain_dtype, bool alone) {
  const bool plain = !plain_dtype.empty();
  plan.job.codes.data = pointer<char>(codes);
  plan.job.scales.data = pointer<char>(scales);
  plan.job.stored = {true,
                     plain,
                     plain ? dtype_named(plain_dtype) : DType{},
                     alone,
                     pointer<float>(scale_table),
                     pointer<float>(column_factors)};
}

void find_amax(const Plan& plan, Address values, Address amax, int threads) {
  const Unlocked unlocked(plan.job);
  Driver{*plan.kernels, threads}.find_amax(plan.at(values, amax), true);
}

void quantize(const Plan& plan, Address values, Address codes, Address scales, Address amax,
              bool amax_given, i64 clear_bytes, u64 random_key, i64 first_row, i64 first_col,
              int threads) {
  Job job = plan.at(values, amax);
  job.codes.data = pointer<char>(codes);
  job.scales.data = pointer<char>(scales);
  job.random_key = random_key, job.first_row = first_row, job.first_col = first_col;
  const Unlocked unlocked(job);
  if (clear_bytes) std::memset(job.scales.data, 0, std::size_t(clear_bytes));
  Driver{*plan.kernels, threads}.quantize(job, amax_given);
}

void dequantize(const Plan& plan, Address values, Address codes, Address scales, Address amax,
                int threads) {
  Job job = plan.at(values, amax);
  job.codes.data = pointer<char>(codes);
  job.scales.data = pointer<char>(scales);
  const Unlocked unlocked(job);
  Driver{*plan.kernels, threads}.dequantize(job);
}

ErrorSums measure(const Plan& plan, Address values, Address amax, Address histogram,
                  std::array<Address, 6> blocks, u64 random_key, i64 first_row, i64 first_col,
                  int threads) {
  Job job = plan.at(values, amax);
  job.histogram = pointer<u64>(histogram);
  job.blocks = {pointer<float>(blocks[0]),  pointer<float>(blocks[1]),
                pointer<float>(blocks[2]),  pointer<std::uint8_t>(blocks[3]),
                pointer<double>(blocks[4]), pointer<double>(blocks[5])};
  job.random_key = random_key, job.first_row = first_row, job.first_col = first_col;
  const Unlocked unlocked(job);
  return Driver{*plan.kernels, threads}.measure(job);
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
  m.attr("HISTOGRAM_BINS") = kHistogramBins;
  m.attr("HISTOGRAM_SHIFT") = kHistogramShift;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  m.def("describe", describe);
  m.def("survive_lost_pages", survive_lost_pages);
  m.def("lost_pages", lost_pages);

  nb::class_<Plan>(m, "Plan")
      .def("__init__", make_plan, "isa"_a, "element"_a, "scale_element"_a, "rule"_a, "block"_a,
           "scale_max"_a, "encode_cap"_a, "four_over_six"_a, "hadamard_signs"_a, "rht"_a,
           "stochastic"_a, "amax_per_row"_a, "dtype"_a, "shape"_a, "value_strides"_a,
           "code_strides"_a, "scale_strides"_a, "scale_row_shift"_a, "swizzled"_a)
      .def("attach", attach)
      .def("find_amax", find_amax)
      .def("quantize", quantize)
      .def("dequantize", dequantize)
      .def("measure", measure);

  nb::class_<ErrorSums>(m, "ErrorSums")
      .def_ro("xx", &ErrorSums::xx)
      .def_ro("xq", &ErrorSums::xq)
      .def_ro("qq", &ErrorSums::qq)
      .def_ro("error", &ErrorSums::error)
      .def_ro("block_ratio", &ErrorSums::block_ratio)
      .def_ro("max_error", &ErrorSums::max_error)
      .def_ro("scale_sum", &ErrorSums::scale_sum)
      .def_ro("scale_squares", &ErrorSums::scale_squares)
      .def_ro("log_sum", &ErrorSums::log_sum)
      .def_ro("log_squares", &ErrorSums::log_squares)
      .def_ro("scale_min", &ErrorSums::scale_min)
      .def_ro("scale_max", &ErrorSums::scale_max)
      .def_ro("nonfinite", &ErrorSums::nonfinite)
      .def_ro("nonfinite_decoded", &ErrorSums::nonfinite_decoded)
      .def_ro("underflow", &ErrorSums::underflow)
      .def_ro("overflow", &ErrorSums::overflow)
      .def_ro("held_blocks", &ErrorSums::held_blocks)
      .def_ro("flushed_blocks", &ErrorSums::flushed_blocks)
      .def_ro("amax", &ErrorSums::amax);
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
