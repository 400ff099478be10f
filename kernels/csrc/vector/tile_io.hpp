// Reads and writes tiles of values and of codes, for any strides and ragged edges.
#pragma once

#include "dtypes.hpp"
#include "tile.hpp"
#include "transpose.hpp"

namespace fpq {
namespace {

// Ragged or strided groups pass through a dense, zero-padded copy.
struct Staging {
  alignas(64) char bytes[V * kMaxTileCols * 4];
};

template <int Item>
void copy_items(Plane to, Plane from, int rows, int items) {
  for (int r = 0; r < rows; ++r) {
    char* out = to.data + r * to.row_stride;
    const char* in = from.data + r * from.row_stride;
    if (to.col_stride == Item && from.col_stride == Item) {
      std::memcpy(out, in, std::size_t(items) * Item);
    } else {
      for (int i = 0; i < items; ++i)
        std::memcpy(out + i * to.col_stride, in + i * from.col_stride, Item);
    }
  }
}

// `group` starts at the group's first item. Its rows have `items` items, padded to `words` words.
template <int Item, class Take>
FPQ_INLINE void read_group(Plane group, int rows, int items, int words, Staging& staging,
                           Take take) {
  if (group.col_stride != Item || rows < V || items * Item < words * 4) {
    const Plane dense{staging.bytes, words * 4, Item};
    std::memset(staging.bytes, 0, std::size_t(words) * 4 * V);
    copy_items<Item>(dense, group, rows, items);
    group = dense;
  }
  read_rows(group.data, group.row_stride, words, take);
}

template <int Item, class Give>
FPQ_INLINE void write_group(Plane group, int rows, int items, int words, Staging& staging,
                            Give give) {
  const bool direct = group.col_stride == Item && rows == V && items * Item == words * 4;
  const Plane to = direct ? group : Plane{staging.bytes, words * 4, Item};
  write_rows(to.data, to.row_stride, words, give);
  if (!direct) copy_items<Item>(group, to, rows, items);
}

inline Plane group_of(const Plane& plane, char* corner, int group) {
  return {corner + group * V * plane.row_stride, plane.row_stride, plane.col_stride};
}

// How many leading groups have their lanes side by side in memory, and so need no transpose.
inline int upright_groups(const Plane& plane, int item, const Tile& tile) {
  return plane.row_stride == item && plane.col_stride != item ? tile.rows / V : 0;
}

inline void read_values(const Plane plane, DType dtype, const Tile tile, vf* __restrict out,
                        Staging& staging) {
  char* corner = tile.corner(plane);
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const int upright = upright_groups(plane, T::bytes, tile);
    for (int k = 0; k < (upright ? tile.cols : 0); ++k) {
      const char* line = corner + k * plane.col_stride;
      for (int g = 0; g < upright; ++g)
        out[g * tile.pitch + k] = T::low(load_items<T::bytes>(line + g * V * T::bytes));
    }
    for (int g = 0; g < upright; ++g)
      for (int k = tile.cols; k < tile.width; ++k) out[g * tile.pitch + k] = vf{};
    for (int g = upright; g < tile.groups; ++g) {
      vf* group = out + g * tile.pitch;
      read_group<T::bytes>(
          group_of(plane, corner, g), tile.rows_in(g), tile.cols, tile.width * T::bytes / 4,
          staging, [group](int i, vu word) { unpack<T>(word, group + i * (4 / T::bytes)); });
    }
  });
}

inline void write_values(const Plane plane, DType dtype, const Tile tile, const vf* values,
                         Staging& staging) {
  char* corner = tile.corner(plane);
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const int upright = upright_groups(plane, T::bytes, tile);
    for (int k = 0; k < (upright ? tile.cols : 0); ++k) {
      char* line = corner + k * plane.col_stride;
      for (int g = 0; g < upright; ++g)
        store_items<T::bytes>(line + g * V * T::bytes, T::narrow(values[g * tile.pitch + k]));
    }
    for (int g = upright; g < tile.groups; ++g) {
      const vf* group = values + g * tile.pitch;
      write_group<T::bytes>(group_of(plane, corner, g), tile.rows_in(g), tile.cols,
                            tile.width * T::bytes / 4, staging,
                            [group](int i) { return pack<T>(group + i * (4 / T::bytes)); });
    }
  });
}

// Codes are held packed as they are stored: a lane's word has 4 or 8 of them, the first lowest.
constexpr int codes_per_byte(const Format& format) { return format.element.bits == 4 ? 2 : 1; }

struct CodeShape {
  char* corner;
  int bytes, words, pitch;  // of one row

  CodeShape(const Job& job, const Tile& tile) {
    const int packing = codes_per_byte(job.format);
    corner = job.codes.data + tile.row * job.codes.row_stride +
             tile.col / packing * job.codes.col_stride;
    bytes = ceil_div(tile.cols, packing);
    words = tile.width / (4 * packing);
    pitch = words + 2;
  }
};

inline void read_codes(const Job& job, const Tile tile, vu* __restrict out, Staging& staging) {
  const Plane plane = job.codes;
  const CodeShape shape(job, tile);
  const int upright = upright_groups(plane, 1, tile);
  std::memset(out, 0, sizeof(vu) * std::size_t(upright * shape.pitch));
  for (int k = 0; k < (upright ? shape.bytes : 0); ++k) {
    const char* line = shape.corner + k * plane.col_stride;
    for (int g = 0; g < upright; ++g)
      out[g * shape.pitch + k / 4] |= load_items<1>(line + g * V) << (k % 4 * 8);
  }
  for (int g = upright; g < tile.groups; ++g) {
    vu* group = out + g * shape.pitch;
    read_group<1>(group_of(plane, shape.corner, g), tile.rows_in(g), shape.bytes, shape.words,
                  staging, [group](int i, vu word) { group[i] = word; });
  }
}

inline void write_codes(const Job& job, const Tile tile, const vu* words, Staging& staging) {
  const Plane plane = job.codes;
  const CodeShape shape(job, tile);
  const int upright = upright_groups(plane, 1, tile);
  for (int k = 0; k < (upright ? shape.bytes : 0); k += 4) {
    char* line = shape.corner + k * plane.col_stride;
    if (k + 4 <= shape.bytes) {
      for (int g = 0; g < upright; ++g)
        store_byte_columns(line + g * V, plane.col_stride, words[g * shape.pitch + k / 4]);
    } else {
      for (int g = 0; g < upright; ++g) {
        store(staging.bytes, words[g * shape.pitch + k / 4]);
        copy_items<1>(group_of(plane, line, g), {staging.bytes, 4, 1}, V, shape.bytes - k);
      }
    }
  }
  for (int g = upright; g < tile.groups; ++g) {
    const vu* group = words + g * shape.pitch;
    write_group<1>(group_of(plane, shape.corner, g), tile.rows_in(g), shape.bytes, shape.words,
                   staging, [group](int i) { return group[i]; });
  }
}

}  // namespace
}  // namespace fpq
