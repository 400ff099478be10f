// Compiled once for each instruction set, with its own FPQ_ISA, FPQ_LANES and target flags.
#include "amax.hpp"
#include "dequantize.hpp"
#include "describe.hpp"
#include "measure.hpp"
#include "quantize.hpp"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "codes are packed in little-endian words");

namespace fpq::FPQ_ISA {

extern const Kernels kernels;
const Kernels kernels = {dense_amax, tiled_amax, quantize, dequantize, measure, describe};

}  // namespace fpq::FPQ_ISA
