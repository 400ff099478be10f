// A Plan is a Job as Python describes it once: its format, shape and strides.
#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <tuple>

#include "driver.hpp"

namespace fpq {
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
  i64 padded_scale_bytes;  // the size of the scales if they have padding to clear, or else 0

  Job at(Address values, Address amax) const {
    Job bound = job;
    bound.values.data = pointer<char>(values);
    bound.amax = pointer<float>(amax);
    return bound;
  }

  Job at(Address values, Address codes, Address scales, Address amax) const {
    Job bound = at(values, amax);
    bound.codes.data = pointer<char>(codes);
    bound.scales.data = pointer<char>(scales);
    return bound;
  }
};

void make_plan(Plan* self, const std::string& isa, const ElementFields& element,
               const ElementFields& scale_element, const std::string& rule, Pair block,
               float scale_max, float encode_cap, const std::string& four_over_six, bool search,
               u32 hadamard_signs, bool rht, bool stochastic, bool amax_per_row,
               const std::string& dtype, Pair shape, Pair value_strides, Pair code_strides,
               Pair scale_strides, int scale_row_shift, bool swizzled, i64 padded_scale_bytes) {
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
                search,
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
  new (self) Plan{&kernels_named(isa), job, padded_scale_bytes};
}

// Gives the scale search a weight for each oriented column.
void weigh(Plan& plan, Address weights) { plan.job.column_weights = pointer<float>(weights); }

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

}  // namespace
}  // namespace fpq
