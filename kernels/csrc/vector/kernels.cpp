// Compiled once for each instruction set, with its own FPQ_ISA, FPQ_LANES and target flags.
#include "amax.hpp"
#include "channels.hpp"
#include "compensate.hpp"
#include "dequantize.hpp"
#include "describe.hpp"
#include "fake_quantize.hpp"
#include "measure.hpp"
#include "quantize.hpp"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "codes are packed in little-endian words");

namespace fpq::FPQ_ISA {

extern const Kernels kernels;
const Kernels kernels = {dense_amax, amax,          quantize, dequantize, fake_quantize,
                         measure,    measure_lines, describe, sum_lines,  tabulate_scales,
                         compensate};

}  // namespace fpq::FPQ_ISA
