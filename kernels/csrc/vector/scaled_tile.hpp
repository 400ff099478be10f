// The steps that `quantize` and `measure` share: read a tile, transform it, and choose its scales.
#pragma once

#include "hadamard.hpp"
#include "scale_io.hpp"
#include "scales.hpp"
#include "search.hpp"
#include "tile_io.hpp"

namespace fpq {
namespace {

class ScaledTile {
 public:
  const vf* scaled;  // what is quantized: `values`, or their Hadamard transform
  bool has_nan;
  vi nonfinite;                   // counted, in each lane, when they are read as zeros
  vf observed, observed_rotated;  // the amax of `values`, and of their transform
  Staging staging;
  vf values[kMaxTileVectors];
  vf amax[kMaxTileRuns];  // of `scaled`, at [group * tile.runs + run], as are the scales
  Scale scales[kMaxTileRuns];

  void begin() {
    nonfinite = vi{};
    observed = observed_rotated = vf{};
  }

  void read(const Job& job, const Tile tile, bool finite_only) {
    read_values(job.values, job.dtype, tile, values, staging);
    scaled = values;
    const vf top = find_amax(tile, values, finite_only);
    observed = max(observed, top);
    if (!job.format.rht) return;
    moderate_ = !has_nan && !any(top > kModerate);
    const auto transform = moderate_ ? rotate_moderate : rotate;
    for (int g = 0; g < tile.groups; ++g) {
      for (int k = 0, at = g * tile.pitch; k < tile.width; k += 16, at += 16) {
        // A short last run has no room for 16 outputs, so it stays as it is.
        if (k + 16 <= tile.cols) transform(job.format.hadamard_signs, values + at, rotated_ + at);
        else std::memcpy(rotated_ + at, values + at, 16 * sizeof(vf));
      }
    }
    scaled = rotated_;
    observed_rotated = max(observed_rotated, find_amax(tile, rotated_, false));
  }

  // Undoes the transform of 16 decoded values of this tile.
  FPQ_INLINE void undo_rotation(const Format& format, vf* q) const {
    if (!moderate_) return unrotate(format.hadamard_signs, q);
    unrotate_moderate(
        format.hadamard_signs, [q](int i) { return q[i]; }, [q](int i, vf x) { q[i] = x; });
  }

  void choose_scales(const Job& job, const Tile tile) {
    const Format& format = job.format;
    if (format.rht && format.rule == ScaleRule::two_level) moderate_ &= *job.amax <= kModerate;
    if (format.block_rows > 1) share_amax(tile, format.block_rows / V);
    if (format.search && format.rule == ScaleRule::two_level) {
      search<kNvBlock>(job, tile, TwoLevelScales(format, splat(*job.amax)));
    } else if (format.search) {
      search<kMxBlock>(job, tile, PowerOfTwoScales(format));
    } else if (format.rule == ScaleRule::two_level) {
      if (format.four_over_six != FourOverSix::off) return four_over_six(job, tile);
      TwoLevelScales rule(format, given_amax(job, tile.row));
      for (int g = 0, i = 0; g < tile.groups; ++g) {
        if (g && job.amax_per_row) rule = TwoLevelScales(format, given_amax(job, tile.row + g * V));
        for (int b = 0; b < tile.runs; ++b, ++i) scales[i] = rule(amax[i]);
      }
    } else if (format.block_cols == 0) {
      for (int g = 0; g < tile.groups; ++g) {
        const Scale scale = fp32_scale(format, given_amax(job, tile.row + g * V));
        for (int b = 0; b < tile.runs; ++b) scales[g * tile.runs + b] = scale;
      }
    } else if (has_fp32_scales(format)) {
      for (int i = 0; i < tile.groups * tile.runs; ++i) scales[i] = fp32_scale(format, amax[i]);
    } else {
      const PowerOfTwoScales rule(format);
      for (int i = 0; i < tile.groups * tile.runs; ++i) scales[i] = rule(amax[i]);
    }
  }

 private:
  // Magnitudes order as integers, with NaN above Inf, so one test per tile finds both.
  vf find_amax(const Tile tile, vf* x, bool finite_only) {
    vi top{};
    for (int g = 0, i = 0; g < tile.groups; ++g) {
      const vf* run = x + g * tile.pitch;
      for (int b = 0; b < tile.runs; ++b, ++i) {
        vi even{}, odd{};
        for (int k = 0; k < tile.run; k += 16, run += 16) {
#pragma GCC unroll 8
          for (int j = 0; j < 16; j += 2) {
            even = max(even, vi(abs(run[j])));
            odd = max(odd, vi(abs(run[j + 1])));
          }
        }
        amax[i] = vf(max(even, odd));
        top = max(top, vi(amax[i]));
      }
    }
    has_nan = false;
    return any(top >= int(kExponent)) ? find_amax_with_care(tile, x, finite_only) : vf(top);
  }

  vf find_amax_with_care(const Tile tile, vf* x, bool finite_only) {
    vf top{};
    for (int g = 0, i = 0; g < tile.groups; ++g) {
      vf* at = x + g * tile.pitch;
      for (int b = 0; b < tile.runs; ++b, ++i) {
        amax[i] = vf{};
        for (int k = 0; k < tile.run; ++k, ++at) {
          if (finite_only) {
            const vi finite = abs(*at) < kInf;
            nonfinite -= ~finite;
            *at = keep(finite, *at);
          }
          amax[i] = max(abs(*at), amax[i]);
        }
        top = max(top, amax[i]);
      }
    }
    has_nan = !finite_only;
    return top;
  }

  // Square blocks: every row of a block takes the block's amax.
  void share_amax(const Tile tile, int groups_per_block) {
    for (int first = 0; first < tile.groups; first += groups_per_block) {
      const int end = lesser(tile.groups, first + groups_per_block);
      for (int b = 0; b < tile.runs; ++b) {
        vf top{};
        for (int g = first; g < end; ++g) top = max(top, amax[g * tile.runs + b]);
        top = splat(lane_max(top));
        for (int g = first; g < end; ++g) amax[g * tile.runs + b] = top;
      }
    }
  }

  template <int Length, class Rule>
  __attribute__((noinline)) void search(const Job& job, const Tile tile, const Rule rule) {
    for (int g = 0, i = 0; g < tile.groups; ++g)
      for (int k = 0; k < tile.runs * Length; k += Length, ++i)
        scales[i] =
            search_scale<Length>(job, rule, scaled + g * tile.pitch + k, amax[i], tile.col + k);
  }

  // Each block takes the scale that maps its amax to 6 or to 4, whichever has the smaller error.
  void four_over_six(const Job& job, const Tile tile) {
    const Format& format = job.format;
    const Cast cast(format.element);
    const bool squared = format.four_over_six == FourOverSix::mse;
    for (int g = 0, i = 0; g < tile.groups; ++g) {
      const TwoLevelScales rule(format, given_amax(job, tile.row + g * V));
      for (int b = 0; b < tile.runs; ++b, ++i) {
        const vf* x = scaled + g * tile.pitch + b * tile.run;
        const vf six = (amax[i] / format.element.max) * rule.global;
        for (int c = 0; c < 2; ++c) {
          const vf ideal = c ? six * 1.5f : six, block_scale = rule.round(ideal);
          const Scale scale = rule.nearest(ideal);
          vf sum{};
          for (int k = 0; k < tile.run; ++k) {
            const vf error =
                ((cast.round(x[k] * scale.encode) * block_scale) * rule.amax) / rule.range - x[k];
            sum += squared ? error * error : abs(error);
          }
          (c ? fours_ : scales)[i] = scale;
          errors_[c][i] = sum;
        }
      }
    }
    if (format.block_rows > 1) share_errors(tile, errors_[0]), share_errors(tile, errors_[1]);
    for (int i = 0; i < tile.groups * tile.runs; ++i) {
      const vi four = errors_[1][i] < errors_[0][i];
      const Scale &a = fours_[i], &b = scales[i];
      scales[i] = {four ? a.code : b.code, four ? a.encode : b.encode, four ? a.decode : b.decode};
    }
  }

  // Sums the 16 rows of each square block by halves, as Transformer Engine does.
  static void share_errors(const Tile tile, vf* errors) {
    for (int first = 0; first < tile.groups; first += 16 / V) {
      const int end = lesser(tile.groups, first + 16 / V);
      for (int b = 0; b < tile.runs; ++b) {
        float rows[16] = {};
        for (int g = first; g < end; ++g) store(rows + (g - first) * V, errors[g * tile.runs + b]);
        for (int half = 8; half > 0; half /= 2)
          for (int r = 0; r < half; ++r) rows[r] += rows[r + half];
        for (int g = first; g < end; ++g) errors[g * tile.runs + b] = splat(rows[0]);
      }
    }
  }

  bool moderate_;
  vf rotated_[kMaxTileVectors];
  Scale fours_[kMaxTileRuns];
  vf errors_[2][kMaxTileRuns];
};

}  // namespace
}  // namespace fpq
