#include "gpu/kernels/weights/context.h"

#include <bit>

#include "base/error.h"
#include "gpu/lang/warp.h"

namespace bitmill::gpu {
namespace {

bool has_table(const Field& code) { return code.encoding == Encoding::table || code.encoding == Encoding::codebook; }

}  // namespace

int byte_bias(const Field& code) {
  if (has_table(code)) return -std::ranges::min(code.table);
  return code.encoding == Encoding::twos_complement ? 128 : code.bias;
}

std::array<uint32_t, 4> byte_table(const Field& code) {
  std::array<uint32_t, 4> words{};
  for (int i = 0; i < 16; ++i) words[i / 4] |= static_cast<uint32_t>(code.table[i] + byte_bias(code)) << i % 4 * 8;
  return words;
}

DecodeContext::DecodeContext(KernelBuilder& k, const Format& format)
    : is_apple_(k.target().is_apple()), has_table_(has_table(format.code)), index_bits_(format.code.bits()) {
  if (const Codebook* book = format.code.codebook) {
    entries_ = k.constant<uint32_t>(kCodebooksArgument) + (book->entries.data() - all_codebook_entries().data());
  }
}

int DecodeContext::staged_bytes(const Format& format, int copies) {
  const Codebook* book = format.code.codebook;
  return book == nullptr ? 0 : 4 * static_cast<int>(book->entries.size()) * copies;
}

DecodeContext DecodeContext::with_staged_codebook(KernelBuilder& k, const Format& format, Bytes shared, int copies) {
  DecodeContext context(k, format);
  const Codebook* book = format.code.codebook;
  if (book == nullptr) return context;
  invariant(copies == 1 || copies % 4 == 0, "a codebook's copies are stored four at a time");
  context.entries_are_bytes_ = book->width == 4;
  const std::array<uint32_t, 4> table = byte_table(format.code);

  // All the loads come first, so that they are in flight together.
  const int stores = staged_bytes(format, copies) / 16;
  std::vector<Vals<uint32_t>> loaded;
  for (int first = 0; first < stores; first += k.threads()) {
    const U32 store = min(k.thread_index() + first, stores - 1);
    loaded.push_back(copies == 1 ? (context.entries_ + store * 4).load(4)
                                 : Vals<uint32_t>(4, (context.entries_ + store / (copies / 4)).load()));
  }
  for (int first = 0; first < stores; first += k.threads()) {
    Vals<uint32_t>& words = loaded[first / k.threads()];
    for (U32& word : words) word = context.entries_are_bytes_ ? permute(table[0], table[1], word) : word;
    k.when(first + k.threads() <= stores ? Bool(true) : k.thread_index() + first < stores,
           [&] { (shared.as<uint32_t>() + k.thread_index() * 4 + first * 4).store(words); });
  }
  context.entries_ = shared.as<uint32_t>();
  context.entry_shift_ = std::countr_zero(4U * copies);
  context.own_copy_ = k.lane() % copies * 4;
  return context;
}

DecodeContext DecodeContext::with_staged_codebook(KernelBuilder& k, const Format& format) {
  if (format.code.codebook == nullptr) return {k, format};
  return with_staged_codebook(k, format, k.shared<uint8_t>(staged_bytes(format)));
}

DecodeContext DecodeContext::with_pair_table(KernelBuilder& k, const Format& format) {
  DecodeContext context(k, format);
  const Field& code = format.code;
  if (!has_table(code)) return context;
  const std::array<uint32_t, 4> words = byte_table(code);
  const auto value = [&](U32 nibble) {
    const Bool odd = (nibble & 4) != 0;
    const U32 word = select(nibble < 8, select(odd, U32(words[1]), words[0]), select(odd, U32(words[3]), words[2]));
    return fma(convert<float>(word >> nibble % 4 * 8 & 0xFF), code.unit,
               static_cast<float>(-byte_bias(code)) * code.unit);
  };
  context.pairs_ = k.shared<float>(2 * 256);
  const F32 low = value(k.thread_index() % 16);
  k.loop(k.thread_index(), 256, k.threads(),
         [&](U32 byte) { (context.pairs_ + byte * 2).store({low, value(byte / 16)}); });
  k.sync_block();
  return context;
}

DecodeContext DecodeContext::holding_tables(KernelBuilder& k) const {
  DecodeContext context = *this;
  if (has_table_) context.hidden_zero_ = shuffle(k.lane(), k.lane()) - k.lane();
  return context;
}

// One shift takes the index straight to where the offset wants it, and one logic instruction does the rest.
U32 DecodeContext::entry(const BitsAt& index) const {
  const int down = index.first - entry_shift_;
  const U32 moved = down >= 0 ? index.word >> down : index.word << -down;
  const U32 offset = (moved & low_bits(index_bits_) << entry_shift_) | own_copy_;
  return (entries_.as<uint8_t>() + offset).as<uint32_t>().load();
}

Vals<float> DecodeContext::pair(U32 byte) const {
  Address at = pairs_.address();
  at.base = fma(byte, U32(8), U32(at.recorder, at.base)).raw();  // one instruction, where a pointer's sum is two
  return Ptr<float>(at).load(2);
}

}  // namespace bitmill::gpu
