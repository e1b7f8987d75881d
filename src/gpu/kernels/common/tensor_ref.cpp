#include "gpu/kernels/common/tensor_ref.h"

#include <bit>
#include <numeric>

namespace bitmill::gpu {

TensorKind::TensorKind(const Tensor& tensor) {
  if (!tensor) return;
  present = true;
  dtype = tensor.dtype;
  aligned =
      std::bit_cast<uintptr_t>(tensor.data) % 16 == 0 && (tensor.rows == 1 || tensor.stride * size_of(dtype) % 16 == 0);
}

TensorKind TensorKind::aligned_f32() {
  TensorKind kind;
  kind.present = kind.aligned = true;
  return kind;
}

TensorRef::TensorRef(KernelBuilder& k, const std::string& name, TensorKind kind, ir::Cache cache)
    : k_(&k), kind_(kind), at_(k.global<uint8_t>(name).with(cache)), stride_(k.scalar<uint64_t>(name + "_stride")) {}

TensorRef TensorRef::row(U32 index) const {
  TensorRef moved = *this;
  moved.at_ = at_ + stride_ * mul_wide(index, size_of(kind_.dtype));
  return moved;
}

TensorRef TensorRef::operator+(U32 columns) const {
  TensorRef moved = *this;
  moved.at_ = Bytes(at_.address().advanced(columns, static_cast<int>(size_of(kind_.dtype))));
  return moved;
}

Vals<float> TensorRef::load(int count, Where where) const {
  if (kind_.dtype == DType::f32 && kind_.aligned) return at_.as<float>().load(count, where);
  const auto unpack = kind_.dtype == DType::f16 ? unpack_f16 : unpack_bf16;
  Vals<float> values;
  if (kind_.aligned && count % 2 == 0) {
    for (const U32& pair : at_.as<uint32_t>().load(count / 2, where)) {
      values.push_back(unpack(pair, 0));
      values.push_back(unpack(pair, 1));
    }
    return values;
  }
  for (int i = 0; i < count; ++i) {
    values.push_back(kind_.dtype == DType::f32 ? (at_.as<float>() + i).load(where)
                                               : unpack((at_.as<uint16_t>() + i).load(where), 0));
  }
  return values;
}

void TensorRef::store(const Vals<float>& values, Where where) const {
  if (kind_.dtype == DType::f32 && kind_.aligned) return at_.as<float>().store(values, where);
  const auto pack = [&](F32 low, F32 high) {
    low = F32(&k_->recorder(), low.raw());  // so that a constant is converted at run time too
    return kind_.dtype == DType::f16 ? bitcast<uint32_t>(pack_f16(low, high)) : pack_bf16(low, high);
  };
  const int count = static_cast<int>(values.size());
  if (kind_.aligned && count % 2 == 0) {
    Vals<uint32_t> pairs;
    for (int i = 0; i < count; i += 2) pairs.push_back(pack(values[i], values[i + 1]));
    return at_.as<uint32_t>().store(pairs, where);
  }
  for (int i = 0; i < count; ++i) {
    if (kind_.dtype == DType::f32) {
      (at_.as<float>() + i).store(values[i], where);
    } else {
      (at_.as<uint16_t>() + i).store(pack(values[i], 0.0F), where);
    }
  }
}

Vals<float> TensorRef::load_within(U32 column, int count, int64_t width, Where where) const {
  const int run = static_cast<int>(std::gcd<int64_t>(count, width));
  Vals<float> values;
  for (int i = 0; i < count; i += run) {
    const auto fetch = [&] { return (*this + column + i).load(run, where); };
    for (const F32& v : k_->values_if<float>(column + i < width, run, fetch)) values.push_back(v);
  }
  return values;
}

void TensorRef::store_within(U32 column, const Vals<float>& values, int64_t width, Where where) const {
  const int count = static_cast<int>(values.size());
  const int run = static_cast<int>(std::gcd<int64_t>(count, width));
  for (int i = 0; i < count; i += run) {
    k_->when(column + i < width, [&] { (*this + column + i).store(slice(values, i, run), where); });
  }
}

}  // namespace bitmill::gpu
