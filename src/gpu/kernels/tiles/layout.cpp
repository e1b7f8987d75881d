#include "gpu/kernels/tiles/layout.h"

#include <algorithm>
#include <bit>

#include "base/sizes.h"
#include "gpu/ir/target.h"

namespace bitmill::gpu {
namespace {

// Each binary digit of `2 * column + half` moves an element by its stride.
BitRun plane_run(int width, const Field& code, bool pairs_in_halves) {
  // A 16-bit pair is an mma register as it stands, and a table lookup takes four adjacent nibbles.
  if (width == 16) return {width, 0, {32, 16, 64, 128, 256, 512, 1024}};
  if (code.encoding == Encoding::table) return {width, 0, {16, 4, 8, 32, 64, 128, 256}};
  // Signs that join their digits in the selector of a permute take the same bit of eight nibbles.
  if (code.codebook != nullptr && code.codebook->digit_bits <= 2) return {width, 0, {1, 4, 8, 16, 2, 32, 64}};
  // Otherwise four adjacent columns take the four bytes of a word, so that one mask leaves four byte codes. The other
  // half and further columns fill up those bytes, and then go on to further words.
  BitRun run{width, 0, {0, pairs_in_halves ? 16 : 8, pairs_in_halves ? 8 : 16}};
  int stride = width;
  for (const int digit : {0, 3, 4, 5, 6}) {
    if (stride == 8) stride = 32;
    run.strides[digit] = stride;
    stride *= 2;
  }
  return run;
}

constexpr Field kAbsent{};

}  // namespace

TileLayout::TileLayout(const Format& format, int64_t k, bool has_matrix_scales)
    : format_(&format), has_matrix_scales_(has_matrix_scales) {
  const int narrowest = std::max(64, format.block);
  const int bits = plane_bits();
  cols_ = bits >= 16 ? 64 : bits == 8 ? 128 : 256;
  while (cols_ > narrowest && round_up(k, cols_) - k > k / 32) cols_ /= 2;
}

int TileLayout::cols_of(const Field& field) const {
  return &field == &kMatrixScale ? span() : std::min(span(), format_->weights_of(field));
}

bool TileLayout::pairs_in_halves() const {
  return format_->code.encoding == Encoding::integer && format_->code.bits() == 4;
}

int TileLayout::plane_bits() const {
  if (format_->code.codebook == nullptr) return format_->code.bits();
  return format_->sign.bits() > 1 ? 1 : 0;
}

template <class Visit>
void TileLayout::for_each_record(const Visit& visit) const {
  const Format& f = *format_;
  if (f.code.codebook != nullptr) visit(f.code, plane_bits() == 0 ? f.sign : kAbsent, 1);
  visit(f.scale, f.min, std::max(1, f.group / span()));
  visit(f.outer_scale, f.outer_min, 4);
  if (has_matrix_scales_) visit(kMatrixScale, kAbsent, 16);  // twice, since a tile is a multiple of 16 bytes
}

// The end of `records()`, without making them: planning one step asks for this tens of thousands of times.
int TileLayout::bytes() const {
  int total = kTileRows * cols_ * plane_bits() / 8;
  const auto bits = [&](const Field& field) { return field ? 2 * span() / cols_of(field) * field.bits() : 0; };
  for_each_record([&](const Field& first, const Field& second, int share) {
    total += ceil_div(bits(first) + bits(second), 8) * kWarpSize / share;
  });
  return total;
}

std::vector<Plane> TileLayout::planes() const {
  std::vector<Plane> planes;
  for (int first = 0, bits = plane_bits(); first < bits;) {
    const int width = static_cast<int>(std::bit_floor(static_cast<unsigned>(bits - first)));
    planes.push_back({first, plane_run(width, format_->code, pairs_in_halves()), 2 * span() * width / 32,
                      kTileRows * cols_ * first / 8});
    first += width;
  }
  return planes;
}

std::vector<Record> TileLayout::records() const {
  std::vector<Record> records;
  int offset = kTileRows * cols_ * plane_bits() / 8;
  for_each_record([&](const Field& first, const Field& second, int share) {
    Record& record = records.emplace_back(Record{share});
    int bits = 0;
    for (const Field* field : {&first, &second}) {
      for (int i = 0; *field && i < 2 * span(); i += cols_of(*field)) {
        record.entries.push_back({field, i / span(), i % span(), bits});
        bits += field->bits();
      }
    }
    for (int byte = 0, total = ceil_div(bits, 8); byte < total;) {
      const int size = static_cast<int>(std::bit_floor(std::min(16U, static_cast<unsigned>(total - byte))));
      record.pieces.push_back({byte, size, offset});
      offset += size * kWarpSize / share;
      byte += size;
    }
  });
  return records;
}

}  // namespace bitmill::gpu
