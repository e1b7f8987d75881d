// One head of q, k or v across a warp, as the attention kernels read it.
#pragma once

#include "gpu/kernels/attention/head.h"
#include "gpu/kernels/common/excess.h"

namespace bitmill::gpu {

/// Queries are a padded `RowTile` of f16. Each is scaled to the top of that type's range, and its padding holds the f32
/// that undoes this: the unit of its scores.
class PackedQuery {
 public:
  static constexpr int pitch(int head_dim) { return RowTile::padded_pitch(2 * head_dim); }
  static RowTile rows(Bytes start, int head_dim) { return RowTile::padded(start, 2 * head_dim); }
  static F32 load_unit(const RowTile& queries, int head_dim, U32 row) {
    return queries.at(row, 2 * head_dim, 0).as<float>().load();
  }
  /// Fills all of the padding, so that no sector of global memory is left half written.
  static void store_unit(const RowTile& queries, int head_dim, U32 row, F32 unit) {
    queries.at(row, 2 * head_dim, 0).as<float>().store(Vals<float>(4, unit));
  }

  PackedQuery(KernelBuilder& k, int head_dim, const Vals<float>& values);
  void store(const RowTile& queries, U32 row) const;

 private:
  KernelBuilder& k_;
  int head_dim_;
  Excess excess_;
  Vals<uint32_t> words_;
};

/// A key or a value in the form of `KvPage`.
class CacheRow {
 public:
  CacheRow(KernelBuilder& k, const KvPage& page, const Vals<float>& values);

  /// `scale` is used for bytes alone.
  void store(const RowTile& rows, U32 row, Ptr<uint16_t> exponent, Ptr<float> scale) const;
  void store(Bytes head_start, KvPage::Side side, U32 slot) const {
    store(page_.rows(head_start, side), slot, page_.exponent(head_start, int{side}, slot),
          page_.scale(head_start, int{side}, slot));
  }

 private:
  KernelBuilder& k_;
  KvPage page_;
  Vals<uint32_t> words_;
  U32 exponent_;  // as f16
  F32 scale_;
};

}  // namespace bitmill::gpu
