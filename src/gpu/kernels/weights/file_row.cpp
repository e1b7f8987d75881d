#include "gpu/kernels/weights/file_row.h"

#include <map>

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
  return run.width == 0 ? 0 : load_bits(block, position(run, index, count), run.width);
}

class RowSource final : public BitSource {
 public:
  RowSource(const Format& format, const FileRow& row, U32 first_column)
      : BitSource(format), row_(row), first_column_(first_column) {}

  BitsAt find(const Field& field, int column) override {
    const int first = column - column % format().weights_of(field);
    const auto [found, is_new] = loaded_.try_emplace({&field, first});
    if (is_new) found->second = row_.bits(field, first_column_ + first);
    return {found->second, 0, field.bits() <= 8};
  }

 private:
  FileRow row_;
  U32 first_column_;
  std::map<std::pair<const Field*, int>, U32> loaded_;
};

}  // namespace

U32 load_bits(Bytes block, U32 first, int width) {
  const Bytes at = block + first / 8;
  U32 window = at.load();
  if (width % 8 == 0) {
    for (int byte = 1; byte < width / 8; ++byte) window = window | (at + byte).load() << 8 * byte;
    return window;
  }
  if (8 % width != 0) window = window | (block + (first + (width - 1)) / 8).load() << 8;
  return window >> first % 8 & low_bits(width);
}

void FileRow::pass(Args& args, const std::string& name, const Matrix& matrix) {
  for (int s = 0; s < kMaxStreams; ++s) args.pointer(name + std::to_string(s), matrix.streams[s]);
  args.integer(name + "_blocks", matrix.cols / matrix.format->block).real(name + "_scale", matrix.scale);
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
  const Bytes block = streams_[field.stream] + column / f.block * f.block_bytes[field.stream];
  const U32 index = column % f.block / f.weights_of(field);
  const int count = f.block / f.weights_of(field);
  U32 bits = read_run(field.low, block, index, count);
  for (int piece = 1; piece < field.pieces; ++piece) {
    bits = bits | read_run(field.low, block, piece, field.pieces) << piece * field.low.width;
  }
  bits = bits | read_run(field.high, block, index, count) << field.low.width;
  return &field == &f.code && field.encoding == Encoding::twos_complement ? bits ^ 0x80 : bits;
}

std::unique_ptr<BitSource> FileRow::source(U32 first_column) const {
  return std::make_unique<RowSource>(*format_, *this, first_column);
}

}  // namespace bitmill::gpu
