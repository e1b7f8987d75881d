// Recorders are careless with Ogg. Android's marks no last page, and stamps Opus pages by the clock, as do programs
// that copy the sound out of a video. The decoder gives up where a stamp disagrees with the packets, so they are
// counted anew.
#include "media/audio/ogg.h"

#include <algorithm>
#include <array>
#include <string>

#include "media/audio/bytes.h"

namespace bitmill::container {
namespace {

using namespace std::string_view_literals;

constexpr size_t kStampAt = 6;
constexpr size_t kChecksumAt = 22;
constexpr size_t kHeader = 27;    // whose last byte counts the lengths that follow it
constexpr char kGoesOn = '\xFF';  // as a length: the packet has a further segment

struct Page {
  std::string_view bytes;
  std::string_view lengths;

  /// Takes it off the front of `rest`.
  Page(std::string_view& rest, std::string_view name) {
    size_t size = kHeader + number_at(rest, kHeader - 1, 1);
    lengths = from(rest, kHeader).substr(0, size - kHeader);
    for (const char length : lengths) size += static_cast<uint8_t>(length);
    bytes = rest.substr(0, size);
    if (!rest.starts_with("OggS") || size > rest.size() || field(kChecksumAt, 4) != ogg_checksum(bytes)) {
      refuse_cut_sound(name);
    }
    rest.remove_prefix(size);
  }

  [[nodiscard]] uint64_t field(size_t at, size_t count) const { return number_at(bytes, at, count, false); }
  [[nodiscard]] bool continues_packet() const { return (field(5, 1) & 1U) != 0; }
  [[nodiscard]] bool begins_stream() const { return (field(5, 1) & 2U) != 0; }
  [[nodiscard]] bool ends_stream() const { return (field(5, 1) & 4U) != 0; }
  [[nodiscard]] uint64_t stamp() const { return field(kStampAt, 8); }
  [[nodiscard]] uint64_t number() const { return field(18, 4); }
  [[nodiscard]] std::string_view data() const { return bytes.substr(kHeader + lengths.size()); }
};

/// At 48 kHz, from the first two bytes (RFC 6716, section 3.1).
uint64_t samples_in(std::string_view packet) {
  if (packet.empty()) return 0;
  constexpr std::array<uint64_t, 4> kSpeechFrames{480, 960, 1920, 2880};
  const uint64_t mode = number_at(packet, 0, 1) >> 3U;
  const uint64_t code = number_at(packet, 0, 1) & 3U;
  const uint64_t frame = mode < 16 ? kSpeechFrames[mode % (mode < 12 ? 4 : 2)] : uint64_t{120} << mode % 4;
  return frame * (code == 0 ? 1 : code < 3 ? 2 : number_at(packet, 1, 1) & 63U);
}

/// An Opus stream whose pages each get the count of the samples up to their last whole packet.
class RestampedOpus {
 public:
  void add(const Page& page) {
    const uint64_t before = samples_;
    const bool has_stamp = count_packets(page);
    // The last stamp also says how much of the last packet is padding.
    const uint64_t padding = (samples_ - before) - (page.stamp() - stated_);
    const bool is_padded = page.ends_stream() && padding <= std::min(packet_samples_, samples_ - before);
    const size_t start = bytes.size();
    bytes += page.bytes;
    put(start + kStampAt, 8, has_stamp ? samples_ - (is_padded ? padding : 0) : UINT64_MAX);
    put(start + kChecksumAt, 4, ogg_checksum(from(bytes, start)));
    if (has_stamp) stated_ = page.stamp();
  }

  std::string bytes;

 private:
  static constexpr int64_t kHeaderPackets = 2;

  /// Whether any ends on this page.
  bool count_packets(const Page& page) {
    const int64_t before = packets_;
    std::string_view data = page.data();
    bool begins = !page.continues_packet();
    for (const char length : page.lengths) {
      const std::string_view segment = data.substr(0, static_cast<uint8_t>(length));
      data.remove_prefix(segment.size());
      if (begins) packet_samples_ = packets_ < kHeaderPackets ? 0 : samples_in(segment);
      begins = length != kGoesOn;
      if (!begins) continue;
      samples_ += packet_samples_;
      ++packets_;
    }
    return packets_ > before;
  }

  void put(size_t at, size_t count, uint64_t value) {
    for (size_t i = 0; i < count; ++i) bytes[at + i] = static_cast<char>(value >> 8 * i);
  }

  int64_t packets_ = 0;
  uint64_t samples_ = 0;
  uint64_t packet_samples_ = 0;  // of the latest to begin
  uint64_t stated_ = 0;          // by the latest page that had a stamp
};

}  // namespace

uint32_t ogg_checksum(std::string_view page) {
  static constexpr std::array<uint32_t, 256> kRemainders = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte << 24U;
      for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] << 1U ^ (table[byte] >> 31U) * 0x04C11DB7U;
    }
    return table;
  }();
  uint32_t sum = 0;
  for (const std::string_view part : {page.substr(0, kChecksumAt), "\0\0\0\0"sv, from(page, kChecksumAt + 4)}) {
    for (const char byte : part) sum = sum << 8U ^ kRemainders[sum >> 24U ^ static_cast<uint8_t>(byte)];
  }
  return sum;
}

CheckedSound check_ogg(std::string_view file, std::string_view name) {
  std::string_view rest = file;
  Page page(rest, name);
  const bool is_opus = page.data().starts_with("OpusHead");
  RestampedOpus opus;
  for (bool has_sound = false;;) {
    if (is_opus) opus.add(page);
    has_sound |= page.stamp() != 0 && page.stamp() != UINT64_MAX;
    if (page.ends_stream() || rest.empty() || starts_with_tag(rest)) break;
    const Page next(rest, name);
    if (next.begins_stream()) page.begins_stream() ? refuse_kind_of_sound(name) : refuse_surplus(name);
    // What was recorded from a broadcast lacks the pages between its headers and its first sound.
    if (has_sound && next.number() != page.number() + 1) refuse_cut_sound(name);
    page = next;
  }
  if (page.lengths.ends_with(kGoesOn)) refuse_cut_sound(name);
  if (rest.find("OggS\0"sv) != std::string_view::npos) refuse_surplus(name);
  if (is_opus) return {.head = std::move(opus.bytes)};
  return {.rest = file.substr(0, file.size() - rest.size())};
}

}  // namespace bitmill::container
