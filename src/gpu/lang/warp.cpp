#include "gpu/lang/warp.h"

#include "base/error.h"

namespace bitmill::gpu {
namespace {

template <class T>
Vals<T> record_mma(const Vals<uint32_t>& a, const Vals<uint32_t>& b, const Vals<T>& c, ir::MmaKind kind, Where where) {
  invariant(a.size() == 4 && b.size() == 2 && c.size() == 4, "mma takes fragments of 4, 2 and 4 registers", where);
  ir::Inst inst{.op = ir::Op::mma, .mode = static_cast<uint8_t>(kind), .where = where};
  for (const U32& v : a) inst.src.push_back(v.raw());
  for (const U32& v : b) inst.src.push_back(v.raw());
  for (const Val<T>& v : c) inst.src.push_back(v.raw());
  Recorder* recorder = b[0].recorder() != nullptr ? b[0].recorder() : a[0].recorder();
  return typed<T>(recorder, recorder->produce(std::move(inst), kTypeOf<T>, 4));
}

}  // namespace

Vals<float> mma(const Vals<uint32_t>& a, const Vals<uint32_t>& b, const Vals<float>& c, ir::MmaKind kind, Where where) {
  return record_mma(a, b, c, kind, where);
}

Vals<int32_t> mma(const Vals<uint32_t>& a, const Vals<uint32_t>& b, const Vals<int32_t>& c, Where where) {
  return record_mma(a, b, c, ir::MmaKind::u8_s8, where);
}

Vals<uint32_t> load_matrices(Bytes row, int count, bool transposed, Where where) {
  const Address& at = row.address();
  const ir::Inst inst{
      .op = ir::Op::load_matrix, .src = {at.base}, .imm = at.offset, .mode = uint8_t{transposed}, .where = where};
  return typed<uint32_t>(at.recorder, at.recorder->produce(inst, ir::Type::u32, count));
}

}  // namespace bitmill::gpu
