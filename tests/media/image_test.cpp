// Damaged image files, for the sanitizers too. tests/python/test_images.py compares sound ones with Pillow.
#include <gtest/gtest.h>

#include <random>

#include "base/base64.h"
#include "base/error.h"
#include "media/image/decode.h"
#include "media/image/header.h"

namespace bitmill {
namespace {

// Each has 9 x 5 pixels, and EXIF that turns it by a quarter.
constexpr const char* kProgressiveJpeg =
    "/9j/4AAQSkZJRgABAQAAAQABAAD/4QAiRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAD/2wBDAKBueIx4ZKCMgoy0qqC+8P//8Nzc8P//"
    "////////////////////////////////////////////////////////wgALCAAFAAkBAREA/8QAFQABAQAAAAAAAAAAAAAAAAAAAAH/2gAIAQEA"
    "AAABT//EABQQAQAAAAAAAAAAAAAAAAAAABD/2gAIAQEAAQUCP//EABQQAQAAAAAAAAAAAAAAAAAAABD/2gAIAQEABj8CP//EABUQAQEAAAAAAAAA"
    "AAAAAAAAAAAR/9oACAEBAAE/IVf/2gAIAQEAAAAQP//EABkQAAMAAwAAAAAAAAAAAAAAAAABETFB4f/aAAgBAQABPxBZmutFH//Z";
constexpr const char* kPalettePng =
    "iVBORw0KGgoAAAANSUhEUgAAAAkAAAAFAgMAAADqPS74AAAADFBMVEW224Byl7yVOl8VOl+JQBWnAAAAGmVYSWZNTQAqAAAACAABARIAAwAAAAEA"
    "BgAAAAAAANZnS2kAAAAcSURBVHicY7wZx8m0y56Back7BiYHhgam/y8ZAD+HBn1FzLWYAAAAAElFTkSuQmCC";
constexpr const char* kWebp =
    "UklGRmoAAABXRUJQVlA4WAoAAAAIAAAACAAABAAAVlA4ICoAAADQAQCdASoJAAUAD8D+JaAC7AEWOafkgADJSqDtRsB7ubO+NOmEAgY6kABFWElG"
    "GgAAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA";

class ImageFile : public testing::TestWithParam<const char*> {
 protected:
  std::string file_ = *decode_base64(GetParam());
};

TEST_P(ImageFile, ThatIsCutAnywhereIsRefusedFromItsHeader) {
  EXPECT_TRUE(decode_image(file_, "it").size == (Extent{5, 9}));
  for (size_t size = 0; size < file_.size(); ++size) {
    const std::vector<char> exact(file_.begin(), file_.begin() + static_cast<int64_t>(size));
    EXPECT_THROW(read_image_header({exact.data(), size}, "it"), Error) << size;
  }
}

TEST_P(ImageFile, WithChangedBytesIsRefusedOrHasTheSizeOfItsHeader) {
  std::mt19937 random(1);
  int refused = 0;
  constexpr int kRuns = 1500;
  for (int run = 0; run < kRuns; ++run) {
    std::string changed = file_;
    for (int i = 0; i <= run % 3; ++i) changed[random() % changed.size()] = static_cast<char>(random());
    try {
      const Extent size = read_image_header(changed, "it").upright();
      const Pixels image = decode_image(changed, "it");
      EXPECT_TRUE(image.size == size) << run;
      EXPECT_EQ(std::ssize(image.bytes), size.area() * Pixels::kChannels) << run;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::invalid_argument) << error.what();
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kRuns);
}

TEST(JpegFiles, WithHarmlessFaultsDecodeAndHideNoDamage) {
  const std::string sound = *decode_base64(kProgressiveJpeg);
  std::string odd = sound;
  odd[11] = 7;  // the JFIF version
  odd.insert(odd.find("\xFF\xDB"), "stray");
  EXPECT_EQ(decode_image(odd, "it").bytes, decode_image(sound, "it").bytes);
  odd.erase(odd.size() - 8, 6);  // from the last scan
  EXPECT_THROW(decode_image(odd, "it"), Error);
}

TEST(ImageHeaders, ThatClaimMoreThanTheirFileCanHoldAreRefused) {
  std::string file = *decode_base64(kProgressiveJpeg);
  file.replace(file.find("\xFF\xC2") + 5, 4, "\x20\x01\x20\x01");  // 8193 x 8193
  EXPECT_THROW(read_image_header(file, "it"), Error);
}

INSTANTIATE_TEST_SUITE_P(Kinds, ImageFile, testing::Values(kProgressiveJpeg, kPalettePng, kWebp), [](const auto& kind) {
  return std::string(image_media_type(*decode_base64(kind.param)).substr(6));
});

}  // namespace
}  // namespace bitmill
