// Reads the headers and units of tiles. tile_format.h has the layout.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr int bytes_of(Encoding encoding) {
  return encoding == Encoding::f32 ? 4 : encoding == Encoding::f16 || encoding == Encoding::bf16 ? 2 : 1;
}

template <Encoding Type>
BITMILL_INLINE F load_numbers(const std::byte* p) {
  if constexpr (Type == Encoding::f32) {
    return load<F>(p);
  } else if constexpr (Type == Encoding::f16) {
    return load_f16(p);
  } else if constexpr (Type == Encoding::bf16) {
    return load_bf16(p);
  } else if constexpr (Type == Encoding::twos_complement) {
    return to_float(load_i8(p));
  } else if constexpr (Type == Encoding::e8m0) {
    return F(larger(I((U(load_i8(p)) & 0xFFU) << 23), splat(1 << 22)));  // The lowest is subnormal.
  } else {
    static_assert(Type == Encoding::e4m3);
    const I bits = load_i8(p);
    const I rest = bits & 0x7F;
    const F value = rest < 8 ? to_float(rest) * 0x1p-9F : F((rest << 20) + (120 << 23));
    return F(U(value) | U(rest == 0x7F) | (U(bits) & 0x80000000U));
  }
}

template <Encoding Type>
BITMILL_INLINE void widen(const std::byte* p, int64_t count, F factor, F* out) {
  BITMILL_PRAGMA(GCC unroll 4)
  for (int64_t i = 0; i < count; ++i) out[i] = factor * load_numbers<Type>(p + i * kLanes * bytes_of(Type));
}

/// `count` consecutive arrays over the lanes, each times `factor`.
inline void widen(Encoding type, const std::byte* p, int64_t count, F factor, F* out) {
  switch (type) {
    case Encoding::f16: return widen<Encoding::f16>(p, count, factor, out);
    case Encoding::bf16: return widen<Encoding::bf16>(p, count, factor, out);
    case Encoding::f32: return widen<Encoding::f32>(p, count, factor, out);
    case Encoding::twos_complement: return widen<Encoding::twos_complement>(p, count, factor, out);
    case Encoding::e8m0: return widen<Encoding::e8m0>(p, count, factor, out);
    case Encoding::e4m3: return widen<Encoding::e4m3>(p, count, factor, out);
    default: broken_invariant("numbers of 8 bits or more are floats or signed bytes");
  }
}

/// The scales of a chunk's groups and then their mins, outer factors and sign included.
struct GroupNumbers {
  F values[2 * kMaxGroups];
};

/// Sixteen narrow numbers fill whole words. Where a header has only eight, the rest are codes, and go unused.
template <int Bits>
BITMILL_INLINE void unpack_numbers(const std::byte* p, int groups, int count, F scale, F min, F* out) {
  for (int first = 0; first < count; first += 16, p += Bits / 2 * kVectorBytes) {
    const F factors[2] = {first < groups ? scale : min, first + 8 < groups ? scale : min};
    BITMILL_UNROLL for (int i = 0; i < 16; ++i) {
      const std::byte* word = p + i * Bits / 32 * kVectorBytes;
      const int shift = i * Bits % 32;
      U bits = load<U>(word) >> shift;
      if (shift + Bits > 32) bits |= load<U>(word + kVectorBytes) << (32 - shift);
      out[first + i] = to_float(I(bits & ((1U << Bits) - 1))) * factors[i / 8];
    }
  }
}

/// The header of an IQ format: an outer scale, and a nibble for each of 8 or 16 groups.
BITMILL_INLINE void read_odd_scales(const std::byte* p, int groups, GroupNumbers& out) {
  const F scale = load_f16(p), step = scale + scale;
  for (int first = 0; first < groups; first += 8) {
    const U nibbles = load<U>(p + 2 * kLanes + first / 8 * kVectorBytes);
    BITMILL_UNROLL for (int i = 0; i < 8; ++i) out.values[first + i] =
        fma(to_float(I(nibbles >> 4 * i & 0xFU)), step, scale);
  }
}

inline void read_header(const TileFormat& tile, const std::byte* p, int groups, GroupNumbers& out) {
  const Format& f = *tile.format;
  if (f.scale.encoding == Encoding::odd) return read_odd_scales(p, groups, out);
  F scale = splat(1.0F);
  F min = splat(f.min_sign);
  if (f.outer_scale) scale = load_f16(p);
  if (f.outer_min) min *= load_f16(p + 2 * kLanes);
  p += tile.outer_bytes;
  const int bits = tile.scale_bits;
  const int count = f.min ? 2 * groups : groups;
  if (bits < 8) {
    if (bits == 6) unpack_numbers<6>(p, groups, count, scale, min, out.values);
    if (bits == 4) unpack_numbers<4>(p, groups, count, scale, min, out.values);
    const int start = -f.scale.bias;
    for (int g = 0; start != 0 && g < groups; ++g)
      out.values[g] = fma(scale, splat(static_cast<float>(start)), out.values[g]);
    return;
  }
  widen(f.scale.encoding, p, groups, scale, out.values);
  p += groups * kLanes * bits / 8;
  if (f.has_zero_points) {
    for (int g = 0; g < groups; ++g) out.values[groups + g] = -out.values[g] * to_float(load_i8(p + g * kLanes) & 0xFF);
  } else if (f.min) {
    widen(f.min.encoding, p, groups, min, out.values + groups);
  }
}

/// For products, whose scales must have at most 22 significant bits. Only those stored as f32 have more.
inline void read_product_header(const TileFormat& tile, const std::byte* p, int groups, GroupNumbers& out) {
  read_header(tile, p, groups, out);
  if (tile.format->scale.encoding != Encoding::f32) return;
  for (int g = 0; g < groups; ++g) out.values[g] = F(U(out.values[g]) & ~3U);
}

/// A kind of integer code: its width in the tile, and that of the byte it becomes, which differs if it has a table.
template <int Bits, int ByteBits = Bits>
struct Codes {
  static constexpr int kByteBits = ByteBits;
  static constexpr int kUnitBytes = Bits * kVectorBytes;

  /// Quad `q` of a unit, as the bytes that the dot product takes.
  BITMILL_INLINE static U quad(const TileFormat& tile, const std::byte* unit, int q) {
    constexpr int kLow = low_plane_bits(Bits);
    U bytes = plane<kLow, 0>(unit, q);
    if constexpr (Bits > kLow) bytes |= plane<Bits - kLow, kLow>(unit + kLow * kVectorBytes, q);
    if constexpr (ByteBits != Bits) bytes = lookup(tile.table.data(), bytes);
    return bytes;
  }

 private:
  template <int Width, int First>
  BITMILL_INLINE static U plane(const std::byte* vectors, int q) {
    const U word = load<U>(vectors + q * Width / 8 * kVectorBytes);
    const int shift = q * Width % 8 - First;
    return (shift < 0 ? word << -shift : word >> shift) & (((1U << Width) - 1) << First) * 0x01010101U;
  }
};

/// Calls `body` with the `Codes` of a format.
template <class Body>
BITMILL_INLINE void with_codes(const TileFormat& tile, const Body& body) {
  if (tile.byte_bits == 7) return body(Codes<4, 7>{});
  if (tile.has_table) return tile.byte_bits == 8 ? body(Codes<4, 8>{}) : body(Codes<4, 5>{});
  switch (tile.code_bits) {
    case 2: return body(Codes<2>{});
    case 3: return body(Codes<3>{});
    case 4: return body(Codes<4>{});
    case 5: return body(Codes<5>{});
    case 6: return body(Codes<6>{});
    default: return body(Codes<8>{});
  }
}

template <class Kind>
void unpack_units(Kind /*kind*/, const TileFormat& tile, const std::byte* unit, int cols, U* quads) {
  for (int first = 0; first < cols / 4; first += kUnitQuads, unit += Kind::kUnitBytes) {
    BITMILL_UNROLL for (int q = 0; q < kUnitQuads; ++q) quads[first + q] = Kind::quad(tile, unit, q);
  }
}

/// Every quad of a chunk with integer codes.
inline void unpack_quads(const TileFormat& tile, const std::byte* chunk, int cols, U* quads) {
  with_codes(tile, [&](auto kind) { unpack_units(kind, tile, chunk + tile.header_bytes(cols), cols, quads); });
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
