#include "gpu/kernels/tiles/layout.h"

#include <algorithm>
#include <bit>

#include "base/sizes.h"
#include "gpu/ir/target.h"

namespace bitmill::gpu {
namespace {

// Each binary digit of `2 * column + half` moves an element by its stride.
BitRun plane_run(int width, Encoding encoding) {
  // A 16-bit pair is an mma register as it stands, and a table lookup takes four adjacent nibbles.
  if (width == 16) return {width, 0, {32, 16, 64, 128, 256, 512, 1024}};
  if (encoding == Encoding::table) return {width, 0, {16, 4, 8, 32, 64, 128, 256}};
  // Otherwise four adjacent columns take the four bytes of a word, so that one mask leaves four byte codes. The other
  // half and further columns fill up those bytes, and then go on to further words.
  BitRun run{width, 0, {0, 8, 16}};
  int stride = width;
  for (const int digit : {0, 3, 4, 5, 6}) {
    if (stride == 8) stride = 32;
    run.strides[digit] = stride;
    stride *= 2;
  }
  return run;
}

Record make_record(const Field& scale, const Field& min, int groups, int share, int& offset) {
  Record record{share};
  int bits = 0;
  for (const Field* field : {&scale, &min}) {
    for (int i = 0; *field && i < 2 * groups; ++i) {
      record.entries.push_back({field, i / groups, i % groups, bits});
      bits += field->bits();
    }
  }
  for (int first = 0, total = ceil_div(bits, 8); first < total;) {
    const int bytes = static_cast<int>(std::bit_floor(std::min(16U, static_cast<unsigned>(total - first))));
    record.pieces.push_back({first, bytes, offset});
    offset += bytes * kWarpSize / share;
    first += bytes;
  }
  return record;
}

int record_bytes(const Field& scale, const Field& min, int groups, int share) {
  const int bits = 2 * groups * ((scale ? scale.bits() : 0) + (min ? min.bits() : 0));
  return static_cast<int>(ceil_div(bits, 8)) * kWarpSize / share;
}

}  // namespace

TileLayout::TileLayout(const Format& format, int64_t k) : format_(&format) {
  const int narrowest = std::max(64, format.block);
  const int bits = format.code.bits();
  cols_ = bits >= 16 ? 64 : bits == 8 ? 128 : 256;
  while (cols_ > narrowest && round_up(k, cols_) - k > k / 32) cols_ /= 2;
}

int TileLayout::group_cols() const { return format_->is_dense() ? span() : std::min(span(), format_->group); }

bool TileLayout::has_byte_codes() const {
  const Encoding encoding = format_->code.encoding;
  return encoding == Encoding::integer || encoding == Encoding::twos_complement || encoding == Encoding::table;
}

int TileLayout::code_bias() const { return format_->code.encoding == Encoding::integer ? format_->code.bias : 128; }

// The end of `records()`, without making them: planning one step asks for this tens of thousands of times.
int TileLayout::bytes() const {
  const Format& f = *format_;
  return kTileRows * cols_ * f.code.bits() / 8 + record_bytes(f.scale, f.min, groups(), std::max(1, f.group / span())) +
         record_bytes(f.outer_scale, f.outer_min, 1, 4);
}

std::vector<Plane> TileLayout::planes() const {
  std::vector<Plane> planes;
  for (int first = 0, bits = format_->code.bits(); first < bits;) {
    const int width = static_cast<int>(std::bit_floor(static_cast<unsigned>(bits - first)));
    planes.push_back(
        {first, plane_run(width, format_->code.encoding), 2 * span() * width / 32, kTileRows * cols_ * first / 8});
    first += width;
  }
  return planes;
}

std::vector<Record> TileLayout::records() const {
  const Format& f = *format_;
  int offset = kTileRows * cols_ * f.code.bits() / 8;
  Record inner = make_record(f.scale, f.min, groups(), std::max(1, f.group / span()), offset);
  return {std::move(inner), make_record(f.outer_scale, f.outer_min, 1, 4, offset)};
}

}  // namespace bitmill::gpu
