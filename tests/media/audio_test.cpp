// Damaged sound files, for the sanitizers too, and silence. tests/python/test_bad_media.py has each fault by name.
#include <gtest/gtest.h>

#include <random>

#include "base/error.h"
#include "media/audio/container.h"
#include "media/audio/ogg.h"
#include "media/audio/spectrogram.h"

namespace bitmill {
namespace {

using namespace std::string_literals;

std::string wav() {
  return "RIFF\x4C\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x80\x3E\0\0\0\x7D\0\0\2\0\x10\0data\x28\0\0\0"s +
         std::string(40, 'x');
}

std::string ogg_page(char flags, char number, const std::string& packet) {
  std::string page = "OggS\0"s + flags + std::string(20, '\0') + '\1' + static_cast<char>(packet.size()) + packet;
  page[18] = number;
  const uint32_t checksum = container::ogg_checksum(page);
  for (size_t i = 0; i < 4; ++i) page[22 + i] = static_cast<char>(checksum >> 8 * i);
  return page;
}

std::string ogg() { return ogg_page(2, 0, "OpusHead") + ogg_page(0, 1, "OpusTags") + ogg_page(4, 2, "\x0B\3sound"); }

std::string mp3() {
  const std::string frame = "\xFF\xF3\x18\xC0"s + std::string(32, '\0');
  std::string file = "ID3\4\0\0\0\0\0\2ab"s + std::string(frame).replace(13, 12, "Xing\0\0\0\1\0\0\0\5"s);
  for (int i = 0; i < 5; ++i) file += frame;
  return file;
}

/// In memory of its exact size, so that a sanitizer sees a read past its end.
bool is_refused(std::string_view file) {
  const std::vector<char> exact(file.begin(), file.end());
  try {
    const CheckedSound sound = check_container({exact.data(), exact.size()}, "it");
    EXPECT_NE(file.find(sound.rest), std::string_view::npos);
    EXPECT_LT(sound.head.size() + sound.rest.size(), file.size() + 1024);
    return false;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::bad_file) << error.what();
    return true;
  }
}

// A header may count itself, so as much as its size may be missing.
TEST(SoundFiles, ThatAreCutAreRefused) {
  for (const auto& [file, slack] : {std::pair{wav(), 44U}, {mp3(), 36U}}) {
    EXPECT_FALSE(is_refused(file));
    for (size_t size = 0; size + slack < file.size(); ++size) EXPECT_TRUE(is_refused(file.substr(0, size))) << size;
  }
}

// Recorders leave the last page unmarked, so only a cut within a page shows.
TEST(SoundFiles, InOggMayEndWithAnyWholePage) {
  const std::string file = ogg();
  for (size_t size = 0; size <= file.size(); ++size) {
    const bool is_whole = size == file.size() || (size > 0 && file.substr(size).starts_with("OggS"));
    EXPECT_EQ(is_refused(file.substr(0, size)), !is_whole) << size;
  }
}

TEST(SoundFiles, InOggHideNoChangedByte) {
  for (size_t at = 0; at < ogg().size(); ++at) {
    std::string changed = ogg();
    changed[at] ^= 1;
    EXPECT_TRUE(is_refused(changed)) << at;
  }
}

TEST(SoundFiles, MayHaveStrayBytesBeforeTheirFrames) {
  const std::string frames = mp3().substr(12);
  for (const std::string& file : {"stray" + frames, std::string(9000, '\0') + frames}) {
    EXPECT_EQ(check_container(file, "it").rest, frames);
  }
}

TEST(SoundFiles, MayPadAChunkWithASpace) { EXPECT_FALSE(is_refused(wav().insert(12, "note\1\0\0\0a JUNK\0\0\0\0"s))); }

TEST(SoundFiles, WithChangedBytesAreRefusedOrKeepTheirSize) {
  constexpr int kRuns = 3000;
  std::mt19937 random(1);
  for (const std::string& file : {wav(), mp3()}) {
    int refused = 0;
    for (int run = 0; run < kRuns; ++run) {
      std::string changed = run % 5 == 0 ? file + file : file;
      for (int i = 0; i <= run % 4; ++i) changed[random() % changed.size()] = static_cast<char>(random());
      refused += is_refused(changed) ? 1 : 0;
    }
    EXPECT_GT(refused, 0);
    EXPECT_LT(refused, kRuns);
  }
}

/// Of noise whose loudness is given for each tenth of a second.
bool is_steady(const std::vector<float>& loudness) {
  constexpr int64_t kRate = 16'000;
  std::mt19937 random(1);
  std::vector<float> samples;
  for (const float gain : loudness) {
    for (int i = 0; i < kRate / 10; ++i) samples.push_back(gain * (static_cast<float>(random()) * 0x1p-31F - 1));
  }
  const Spectrogram sound(80, 10, kRate, 0, [&](const SampleSink& sink) { sink(samples); });
  return sound.is_steady(0, sound.frames());
}

TEST(Silence, IsNotTakenForASyllableNorASyllableForIt) {
  EXPECT_TRUE(is_steady({0.01F, 0.01F, 0.01F}));
  EXPECT_FALSE(is_steady({0.01F, 0.1F, 0.1F, 0.1F, 0.1F, 0.1F}));
  for (const float hiss : {0.0F, 0.01F}) {
    std::vector<float> loudness(60, hiss);
    std::fill_n(loudness.begin(), 35, 0.0F);
    EXPECT_TRUE(is_steady(loudness));
    loudness[50] = loudness[51] = 0.03F;
    EXPECT_FALSE(is_steady(loudness));
  }
}

}  // namespace
}  // namespace bitmill
