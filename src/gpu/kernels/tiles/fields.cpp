#include "gpu/kernels/tiles/fields.h"

#include <bit>

#include "base/error.h"

namespace bitmill::gpu {
namespace {

/// `BitRun::position` for an index below `count`. Digits whose strides double are taken in one step.
U32 position(const BitRun& run, U32 index, int count) {
  U32 bit = run.offset;
  for (int digit = 0; 1 << digit < count;) {
    int end = digit + 1;
    while (1 << end < count && run.strides[end] == 2 * run.strides[end - 1]) ++end;
    bit = bit + (index >> digit & ((1 << (end - digit)) - 1)) * run.strides[digit];
    digit = end;
  }
  return bit;
}

U32 read_run(const BitRun& run, Bytes block, U32 index, int count) {
  if (run.width == 0) return 0;
  const U32 first = position(run, index, count);
  const Bytes at = block + first / 8;
  U32 window = at.load();
  if (run.width % 8 == 0) {
    for (int byte = 1; byte < run.width / 8; ++byte) window = window | (at + byte).load() << 8 * byte;
    return window;
  }
  if (8 % run.width != 0) window = window | (block + (first + (run.width - 1)) / 8).load() << 8;
  return window >> first % 8 & ((1 << run.width) - 1);
}

F32 table_value(const Field& field, U32 index) {
  const auto words = std::bit_cast<std::array<uint32_t, 4>>(field.table);
  const U32 signed_byte = (index & 7) * 0x1111 | 0x8880;
  const U32 entry =
      select(index < 8, permute(words[0], words[1], signed_byte), permute(words[2], words[3], signed_byte));
  return convert<float>(bitcast<int32_t>(entry)) * field.unit;
}

}  // namespace

F32 field_value(const Field& field, U32 word, int first) {
  if (field.encoding == Encoding::f32) return bitcast<float>(word);
  const U32 bits = word >> first & ((1U << field.bits()) - 1);
  switch (field.encoding) {
    case Encoding::integer: return convert<float>(bitcast<int32_t>(bits) - field.bias);
    case Encoding::twos_complement:
      return convert<float>(bitcast<int32_t>(permute(word, 0, first / 8 * 0x1111 | 0x8880)));
    case Encoding::table: return table_value(field, bits);
    case Encoding::e4m3: return unpack_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7, 0) * 256.0F;
    case Encoding::e8m0: return bitcast<float>(max(bits << 23, 1 << 22));
    case Encoding::f16: return unpack_f16(word, first / 16);
    case Encoding::bf16: return unpack_bf16(word, first / 16);
    default: broken_invariant("an absent field has no value");
  }
}

void FileRow::pass(Args& args, const std::string& name, const Matrix& matrix) {
  for (int s = 0; s < kMaxStreams; ++s) args.pointer(name + std::to_string(s), matrix.streams[s]);
  args.integer(name + "_blocks", matrix.cols / matrix.format->block);
}

FileRow::FileRow(KernelBuilder& k, const std::string& name, const Format& format, U32 row, ir::Cache cache)
    : format_(&format) {
  const U64 blocks_before = mul_wide(row, k.scalar<uint32_t>(name + "_blocks"));
  for (int s = 0; s < kMaxStreams; ++s) {
    streams_[s] = k.global<uint8_t>(name + std::to_string(s)).with(cache) + blocks_before * format.block_bytes[s];
  }
}

U32 FileRow::bits(const Field& field, U32 column) const {
  const Format& f = *format_;
  const int weights_each = &field == &f.code ? 1 : &field == &f.scale || &field == &f.min ? f.group : f.block;
  const Bytes block = streams_[field.stream] + column / f.block * f.block_bytes[field.stream];
  const U32 index = column % f.block / weights_each;
  const int count = f.block / weights_each;
  return read_run(field.low, block, index, count) | read_run(field.high, block, index, count) << field.low.width;
}

F32 FileRow::weight(U32 column) const {
  const Format& f = *format_;
  const auto number = [&](const Field& field, float if_absent) {
    return field ? field_value(field, bits(field, column)) : if_absent;
  };
  const F32 min = f.min ? number(f.outer_min, 1) * number(f.min, 0) * f.min_sign : 0.0F;
  return fma(number(f.outer_scale, 1) * number(f.scale, 1), number(f.code, 0), min);
}

}  // namespace bitmill::gpu
