// Each public op on values and pointers is one of gpu/lang.
#include <algorithm>
#include <array>

#include "api/kernel/recording.h"
#include "gpu/lang/warp.h"

namespace bitmill::kernel {
namespace {

using detail::Op;
using detail::Term;
using Raw = gpu::ir::Value;
using RawOp = gpu::ir::Op;
using RawType = gpu::ir::Type;

constexpr std::array kTypes{RawType::pred, RawType::u32, RawType::s32, RawType::u64, RawType::f32};
/// The first of detail::Op, in its order.
constexpr std::array kPure{
    RawOp::add,     RawOp::sub,     RawOp::mul,   RawOp::div,       RawOp::rem,    RawOp::min,        RawOp::max,
    RawOp::fma,     RawOp::neg,     RawOp::abs,   RawOp::bit_and,   RawOp::bit_or, RawOp::bit_xor,    RawOp::bit_not,
    RawOp::shl,     RawOp::shr,     RawOp::equal, RawOp::not_equal, RawOp::less,   RawOp::less_equal, RawOp::select,
    RawOp::convert, RawOp::bitcast, RawOp::exp2,  RawOp::log2,      RawOp::sqrt,   RawOp::rsqrt};
static_assert(kPure.size() == static_cast<size_t>(Op::to_f16));

template <class T>
Raw across_warp(Op op, gpu::Val<T> v, gpu::U32 lane, Where where) {
  if (op == Op::shuffle) return gpu::shuffle(v, lane, where).raw();
  if (op == Op::shuffle_xor) return gpu::shuffle_xor(v, lane, where).raw();
  return (op == Op::warp_sum ? gpu::warp_sum(v, {}, where) : gpu::warp_max(v, {}, where)).raw();
}

template <class T>
Raw atomic_add(const gpu::Address& at, const Raw& value, Where where) {
  return gpu::Ptr<T>(at).atomic_add({at.recorder, value}, where).raw();
}

Raw compute(gpu::Recorder* r, Op op, RawType type, const std::vector<Raw>& in, Where where) {
  if (op < Op::to_f16) {
    const RawOp pure = kPure[static_cast<size_t>(op)];
    if (in.size() == 1) return gpu::Recorder::pure(r, pure, type, {in[0]});
    if (in.size() == 2) return gpu::Recorder::pure(r, pure, type, {in[0], in[1]});
    return gpu::Recorder::pure(r, pure, type, {in[0], in[1], in[2]});
  }
  switch (op) {
    case Op::to_f16: return gpu::bitcast<uint32_t>(gpu::pack_f16({r, in[0]}, 0.0F)).raw();
    case Op::to_bf16: return gpu::pack_bf16({r, in[0]}, 0.0F).raw();
    case Op::from_f16: return gpu::unpack_f16({r, in[0]}, 0).raw();
    case Op::from_bf16: return gpu::unpack_bf16({r, in[0]}, 0).raw();
    case Op::read: return r->produce({RawOp::read, {}, {in[0]}}, type, 1)[0];
    case Op::variable:
    case Op::assign: {
      const Raw variable = op == Op::variable ? r->new_register(type) : in[0];
      r->append({RawOp::assign, {variable}, {in[op == Op::variable ? 0 : 1]}});
      return variable;
    }
    default: break;
  }
  const gpu::U32 lane(r, in.back());  // of a shuffle
  if (type == RawType::f32) return across_warp<float>(op, {r, in[0]}, lane, where);
  if (type == RawType::s32) return across_warp<int32_t>(op, {r, in[0]}, lane, where);
  return across_warp<uint32_t>(op, {r, in[0]}, lane, where);
}

gpu::Address advance(const gpu::Address& at, const Raw& offset, int size) {
  if (offset.type == RawType::u32) return at.advanced(gpu::U32(at.recorder, offset), size);
  const gpu::U64 wide(at.recorder, offset);
  const bool in_shared = at.base.type == RawType::u32;
  return in_shared && !offset.is_constant() ? at.advanced(gpu::convert<uint32_t>(wide), size) : at.advanced(wide, size);
}

Raw access(Op op, const gpu::Address& at, RawType type, const Raw& value, int size, Where where) {
  if (op == Op::load) return at.load(type, size, 1, where)[0];
  if (op == Op::store) {
    at.store({value}, size, where);
    return value;
  }
  if (type == RawType::f32) return atomic_add<float>(at, value, where);
  return type == RawType::s32 ? atomic_add<int32_t>(at, value, where) : atomic_add<uint32_t>(at, value, where);
}

}  // namespace

RawType ir_type(detail::Type type) { return kTypes[static_cast<size_t>(type)]; }

Term term_of(std::shared_ptr<detail::Recording> recording, const Raw& value) {
  const auto type = static_cast<detail::Type>(std::ranges::find(kTypes, value.type) - kTypes.begin());
  return {std::move(recording), type, value.reg, value.bits};
}

Term term_of(std::shared_ptr<detail::Recording> recording, const gpu::Address& address) {
  return term_of(std::move(recording), Raw{address.base.type, address.base.reg, static_cast<uint64_t>(address.offset)});
}

Raw detail::Recording::raw(const Term& term) const {
  if (term.reg >= 0 && term.recording.get() != this) refuse("a value is from another builder, or was moved from");
  return {ir_type(term.type), term.reg, term.reg < 0 ? term.bits : 0};
}

Term Term::apply(Op op, Type result, std::initializer_list<Term> from, int size, Where where) {
  const Term* owned = std::ranges::find_if(from, [](const Term& term) { return term.recording != nullptr; });
  // Constants belong to no builder, so all that can be done with them alone is to fold them.
  const bool loose = owned == from.end();
  const auto recording = loose ? std::make_shared<Recording>("kernel", gpu::kWarpSize) : owned->recording;
  gpu::Recorder* recorder = &recording->builder().recorder();
  std::vector<Raw> in;
  for (const Term& term : from) in.push_back(recording->raw(term));

  if (op >= Op::advance) {
    const gpu::Address at{recorder, in[0], static_cast<int64_t>(from.begin()->bits)};
    if (op == Op::advance) return term_of(recording, advance(at, in[1], size));
    return term_of(recording, access(op, at, ir_type(result), in.back(), size, where));
  }
  const Raw value = compute(recorder, op, ir_type(result), in, where);
  if (loose && !value.is_constant()) recording->refuse("an op has only constants as operands; work it out in C++");
  return term_of(loose ? nullptr : recording, value);
}

}  // namespace bitmill::kernel
