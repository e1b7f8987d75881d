#include "gpu/lang/recorder.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "base/error.h"

namespace bitmill::gpu {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;

uint64_t all_ones(Type type) { return type == Type::pred ? 1 : type == Type::u64 ? ~uint64_t{0} : 0xFFFFFFFF; }
bool is_unsigned(Type type) { return type == Type::pred || type == Type::u32 || type == Type::u64; }

std::optional<uint64_t> fold_unsigned(Op op, uint64_t a, uint64_t b) {
  switch (op) {
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul:
    case Op::mul_wide: return a * b;
    case Op::div: return b == 0 ? 0 : a / b;
    case Op::rem: return b == 0 ? 0 : a % b;
    case Op::min: return std::min(a, b);
    case Op::max: return std::max(a, b);
    case Op::bit_and: return a & b;
    case Op::bit_or: return a | b;
    case Op::bit_xor: return a ^ b;
    case Op::bit_not: return ~a;
    case Op::shl: return b < 64 ? a << b : 0;
    case Op::shr: return b < 64 ? a >> b : 0;
    case Op::equal: return a == b;
    case Op::not_equal: return a != b;
    case Op::less: return a < b;
    case Op::less_equal: return a <= b;
    case Op::convert: return a;
    default: return std::nullopt;
  }
}

/// `other op constant`, where that is one of the two.
std::optional<Value> fold_identity(Op op, const Value& other, const Value& constant) {
  const uint64_t c = constant.bits;
  if (other.type == Type::f32) {
    const bool same = (op == Op::mul && c == std::bit_cast<uint32_t>(1.0F)) || (op == Op::add && c == 0);
    return same ? std::optional(other) : std::nullopt;
  }
  if (other.type == Type::f16x2) return std::nullopt;
  const Value zero{other.type};
  switch (op) {
    case Op::add:
    case Op::sub:
    case Op::bit_xor:
    case Op::shl:
    case Op::shr: return c == 0 ? std::optional(other) : std::nullopt;
    case Op::bit_or: return c == 0 ? other : c == all_ones(other.type) ? std::optional(constant) : std::nullopt;
    case Op::bit_and: return c == 0 ? zero : c == all_ones(other.type) ? std::optional(other) : std::nullopt;
    case Op::mul: return c == 0 ? zero : c == 1 ? std::optional(other) : std::nullopt;
    case Op::div: return c == 1 ? std::optional(other) : std::nullopt;
    case Op::rem: return c == 1 ? std::optional(zero) : std::nullopt;
    default: return std::nullopt;
  }
}

std::optional<Value> fold(Op op, Type type, const std::vector<Value>& src) {
  if (src.empty()) return std::nullopt;
  const Value& a = src.front();
  const Value& b = src.back();
  if (op == Op::select && a.is_constant()) return src[a.bits != 0 ? 1 : 2];
  if (op == Op::select && src[1] == src[2]) return b;
  if ((op == Op::bitcast || op == Op::convert) && a.type == type) return a;
  if (op == Op::bitcast && a.is_constant()) return Value{type, -1, a.bits};
  if (src.size() > 2) return std::nullopt;
  if (a.is_constant() && b.is_constant() && is_unsigned(a.type) && is_unsigned(type)) {
    if (const auto bits = fold_unsigned(op, a.bits, b.bits)) return Value{type, -1, *bits & all_ones(type)};
  }
  if (op == Op::mul && type == Type::f32 && a.is_constant() && b.is_constant()) {
    const auto number = [](const Value& v) { return std::bit_cast<float>(static_cast<uint32_t>(v.bits)); };
    return Value{type, -1, std::bit_cast<uint32_t>(number(a) * number(b))};
  }
  if (src.size() == 2 && b.is_constant()) return fold_identity(op, a, b);
  return std::nullopt;
}

/// ptxas spends a dozen dependent instructions on any division, even by a power of two. Other constants become
/// Granlund and Montgomery's multiplication, which is exact for every u32.
Value divide_by_constant(Recorder* recorder, Op op, const Value& n, uint32_t divisor) {
  const auto constant = [](uint64_t bits) { return Value{Type::u32, -1, bits}; };
  const auto apply = [&](Op step, const Value& a, const Value& b) {
    return Recorder::pure(recorder, step, step == Op::mul_wide ? Type::u64 : a.type, {a, b});
  };
  const int log = std::bit_width(divisor - 1);
  if (std::has_single_bit(divisor)) {
    return op == Op::div ? apply(Op::shr, n, constant(log)) : apply(Op::bit_and, n, constant(divisor - 1));
  }
  const uint64_t multiplier = (((uint64_t{1} << log) - divisor) << 32) / divisor + 1;
  const Value wide = apply(Op::shr, apply(Op::mul_wide, n, constant(multiplier)), constant(32));
  const Value high = Recorder::pure(recorder, Op::convert, Type::u32, {wide});
  const Value middle = apply(Op::add, high, apply(Op::shr, apply(Op::sub, n, high), constant(1)));
  const Value quotient = apply(Op::shr, middle, constant(log - 1));
  return op == Op::div ? quotient : apply(Op::sub, n, apply(Op::mul, quotient, constant(divisor)));
}

bool commutes(Op op) {
  return op == Op::add || op == Op::mul || op == Op::bit_and || op == Op::bit_or || op == Op::bit_xor;
}

}  // namespace

Value Recorder::pure(Recorder* recorder, Op op, Type type, std::initializer_list<Value> src, int64_t imm) {
  std::vector<Value> sources = src;
  if (commutes(op) && sources[0].is_constant()) std::swap(sources[0], sources[1]);
  if (const auto folded = fold(op, type, sources)) return *folded;
  invariant(recorder != nullptr, "this op on constants alone does not fold: work it out in C++");
  if ((op == Op::div || op == Op::rem) && type == Type::u32 && sources[1].is_constant() && sources[1].bits != 0) {
    return divide_by_constant(recorder, op, sources[0], static_cast<uint32_t>(sources[1].bits));
  }
  Expression expression{op, type, sources, imm};
  for (const auto& scope : recorder->scopes_) {
    if (const auto found = scope.find(expression); found != scope.end()) return found->second;
  }
  const Value result = recorder->produce({.op = op, .src = std::move(sources), .imm = imm}, type, 1)[0];
  recorder->scopes_.back().emplace(std::move(expression), result);
  return result;
}

std::vector<Value> Recorder::produce(ir::Inst inst, Type type, int count) {
  for (int i = 0; i < count; ++i) inst.dst.push_back(new_register(type));
  append(std::move(inst));
  return kernel_.code.back().dst;
}

void Recorder::append(ir::Inst inst) {
  if (inst.op == Op::begin_else || inst.op == Op::end_if || inst.op == Op::end_loop) scopes_.pop_back();
  if (inst.op == Op::begin_else || inst.op == Op::begin_if || inst.op == Op::begin_loop) scopes_.emplace_back();
  kernel_.code.push_back(std::move(inst));
}

Value Recorder::new_register(Type type) {
  kernel_.registers.push_back(type);
  return {type, static_cast<int32_t>(kernel_.registers.size()) - 1};
}

}  // namespace bitmill::gpu
