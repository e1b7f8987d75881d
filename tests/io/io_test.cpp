// What the command line cannot show of base, quant and io. tests/python compares the rest with outside software.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "base/mapped_file.h"
#include "base/printable.h"
#include "io/json.h"
#include "io/temporary_folder.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

std::string digest_of(Digest::Kind kind, const std::string& piece, int repeats = 1) {
  Digest digest(kind);
  for (int i = 0; i < repeats; ++i) digest.update(piece);
  return digest.hex();
}

TEST(Digest, MatchesTheStandardsExamples) {
  using enum Digest::Kind;
  const std::string two_blocks = "abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
  EXPECT_EQ(digest_of(sha1, "abc"), "a9993e364706816aba3e25717850c26c9cd0d89d");
  EXPECT_EQ(digest_of(sha1, two_blocks), "84983e441c3bd26ebaae4aa1f95129e5e54670f1");
  EXPECT_EQ(digest_of(sha256, ""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(digest_of(sha256, two_blocks), "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(digest_of(sha256, std::string(100, 'a'), 10'000),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

TEST(Printable, KeepsTextAndEscapesTheRest) {
  EXPECT_EQ(printable("naïve 日本 🙂"), "naïve 日本 🙂");
  EXPECT_EQ(printable("\x1b\n\x7f\xff\xc0\x80\xe2\x82"), R"(\x1b\n\x7f\xff\xc0\x80\xe2\x82)");
  EXPECT_EQ(printable("abcdef", 3), "abc...");
}

using Files = TemporaryFolder;

TEST_F(Files, TextLosesOnlyItsByteOrderMark) {
  const std::string content = "\xEF\xBB\xBFone\r\ntwo\rthree\r";
  EXPECT_EQ(read_text_file(write(content)), "one\r\ntwo\rthree\r");
  EXPECT_EQ(read_file(write(content)), content);
  EXPECT_THROW(read_file(folder_), Error);
}

TEST_F(Files, ReleasingPagesLosesNothing) {
  const std::string content(1 << 20, 'x');
  const MappedFile file(write(content));
  const std::string elsewhere = std::string(1 << 20, 'x');  // dropping these pages would zero them
  file.release(file.bytes().subspan(100));
  file.release(std::as_bytes(std::span(elsewhere)));
  EXPECT_TRUE(file.text() == content);
  EXPECT_TRUE(elsewhere == content);
}

Matrix floats(const std::vector<float>& values, int64_t cols) {
  return {find_format("F32"), std::ssize(values) / cols, cols, {reinterpret_cast<const std::byte*>(values.data())}};
}

TEST(Encode, FlatAndLopsidedRowsSurviveEveryFormat) {
  constexpr int kCols = 256;
  std::vector<float> weights;
  for (const float level : {0.0F, 0.75F, -0.75F}) weights.insert(weights.end(), kCols, level);
  for (int i = 0; i < kCols; ++i) weights.push_back(i == 70 ? -3.0F : 0.0F);
  for (int i = 0; i < kCols; ++i) weights.push_back(1e-40F * static_cast<float>(i % 7));
  std::vector<float> row(kCols);
  for (const Format& format : all_formats()) {
    if (format.read_only) continue;
    const OwnedMatrix encoded = quantize(floats(weights, kCols), format, 1);
    for (int64_t r = 0; r < encoded.matrix.rows; ++r) {
      decode_row(encoded.matrix, r, row);
      for (int i = 0; i < kCols; ++i) {
        // IQ3_S has no zero, so in the group of the lone weight it gives a fifteenth of that.
        const bool beside_peak = format.name == "IQ3_S" && r == 3 && i / format.group == 70 / format.group;
        ASSERT_NEAR(row[i], weights[r * kCols + i], beside_peak ? 3.0 / 15 : 0.05)
            << format.name << " row " << r << ", " << i;
      }
    }
  }
}

TEST(Encode, KeepsAMatrixBelowTheRangeOfItsScales) {
  std::vector<float> weights(512), row(256);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = 0x1p-30F * std::sin(static_cast<float>(i));
  for (const char* name : {"Q8_0", "Q4_K", "mlx-4", "mlx-nvfp4"}) {
    const OwnedMatrix encoded = quantize(floats(weights, 256), parse_format(name), 1);
    decode_row(encoded.matrix, 1, row);
    for (int i = 0; i < 256; ++i) ASSERT_NEAR(row[i], weights[256 + i], 0x1p-32F) << name;
  }
  EXPECT_THROW(quantize(floats(weights, 256), parse_format("F16"), 1), Error);
}

TEST(Encode, ThreadsDoNotChangeTheBytes) {
  std::vector<float> weights(700 * 256);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = std::sin(static_cast<float>(i));
  for (const char* name : {"Q4_K", "mlx-3"}) {
    const OwnedMatrix one = quantize(floats(weights, 256), parse_format(name), 1);
    const OwnedMatrix many = quantize(floats(weights, 256), parse_format(name), 3);
    EXPECT_EQ(std::memcmp(one.storage.get(), many.storage.get(), one.matrix.bytes()), 0) << name;
  }
}

TEST(Encode, RefusesRowsOfPartialBlocks) {
  EXPECT_THROW(quantize(floats(std::vector<float>(96), 96), parse_format("Q4_K")), Error);
}

}  // namespace
}  // namespace bitmill
