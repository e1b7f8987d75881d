// What prepared weights keep resident.
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "backends/cpu/cpu_device.h"
#include "selftest/random.h"

namespace bitmill {
namespace {

#if defined(__linux__) && !defined(BITMILL_SANITIZED)

int64_t resident_bytes() {
  int64_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST(Memory, TilesAreNoLargerThanTheFileAndAreGivenBack) {
  constexpr int64_t kSlack = 3 << 20;  // a huge page, and a little
  const auto device = make_cpu_device({.threads = 1});
  selftest::Random random(1);
  for (const char* format : {"Q4_K", "Q6_K", "Q3_K", "Q5_0", "mlx-3-g64-bf16"}) {
    const selftest::RandomWeights source({{{format, 32768}}, 4096}, random);
    const int64_t bytes = source.source().parts[0].bytes();
    const int64_t before = resident_bytes();
    std::unique_ptr<Weights> weights = device->prepare(source.source());
    EXPECT_NEAR(resident_bytes() - before, bytes, kSlack) << format;
    weights.reset();
    EXPECT_LT(resident_bytes() - before, kSlack) << format;
  }
}

#endif

TEST(Memory, EachPartOfTheSourceIsReleasedOnce) {
  selftest::Random random(1);
  for (const bool gated : {false, true}) {
    std::vector<selftest::PartSpec> parts{{"Q4_0", 24}};
    if (!gated) parts.push_back({"Q8_0", 9});
    const selftest::RandomWeights weights({parts, 64, 3, gated}, random);
    WeightSource source = weights.source();
    std::vector<const std::byte*> released, expected;
    source.consumed = [&](const Matrix& part) { released.push_back(part.streams[0]); };
    for (const Matrix& part : source.parts) expected.push_back(part.streams[0]);
    make_cpu_device({.threads = 2})->prepare(source);
    EXPECT_EQ(released, expected);
  }
}

}  // namespace
}  // namespace bitmill
