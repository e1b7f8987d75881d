#include "gpu/lang/pointer.h"

#include <numeric>

#include "base/error.h"

namespace bitmill::gpu {
namespace {

int vector_width(int element_bytes, int count) { return element_bytes == 4 ? std::gcd(count, 4) : 1; }

}  // namespace

Address Address::advanced(U32 index, int element_bytes) const {
  if (index.raw().is_constant()) return advanced(convert<uint64_t>(index), element_bytes);
  if (base.type == ir::Type::u64) return advanced(mul_wide(index, element_bytes), 1);
  return {recorder, (U32(recorder, base) + index * element_bytes).raw(), offset, cache};
}

Address Address::advanced(U64 index, int element_bytes) const {
  const U64 bytes = index * element_bytes;
  if (bytes.raw().is_constant()) return {recorder, base, offset + static_cast<int64_t>(bytes.raw().bits), cache};
  invariant(base.type == ir::Type::u64, "a shared pointer takes 32-bit offsets");
  return {recorder, (U64(recorder, base) + bytes).raw(), offset, cache};
}

ir::Value Address::value() const {
  return base.type == ir::Type::u64 ? (U64(recorder, base) + offset).raw() : (U32(recorder, base) + offset).raw();
}

std::vector<ir::Value> Address::load(ir::Type type, int element_bytes, int count, Where where) const {
  const int width = vector_width(element_bytes, count);
  std::vector<ir::Value> values;
  for (int i = 0; i < count; i += width) {
    const ir::Inst inst{.op = ir::Op::load,
                        .src = {base},
                        .imm = offset + i * element_bytes,
                        .mode = static_cast<uint8_t>(cache),
                        .element_bytes = static_cast<uint8_t>(element_bytes),
                        .where = where};
    for (const ir::Value& v : recorder->produce(inst, type, width)) values.push_back(v);
  }
  return values;
}

void Address::store(const std::vector<ir::Value>& values, int element_bytes, Where where) const {
  const int count = static_cast<int>(values.size());
  const int width = vector_width(element_bytes, count);
  for (int i = 0; i < count; i += width) {
    ir::Inst inst{.op = ir::Op::store,
                  .src = {base},
                  .imm = offset + i * element_bytes,
                  .element_bytes = static_cast<uint8_t>(element_bytes),
                  .where = where};
    inst.src.insert(inst.src.end(), values.begin() + i, values.begin() + i + width);
    recorder->append(std::move(inst));
  }
}

}  // namespace bitmill::gpu
