// The case list on every device.
#include "ops/expect_cases.h"
#include "ops/on_device.h"
#include "selftest/rig.h"

namespace bitmill::selftest {
namespace {

using Cases = OnDevice;
INSTANTIATE_TEST_SUITE_P(On, Cases, OnDevice::all(), OnDevice::label);

TEST_P(Cases, Pass) { expect_cases_pass(device(), is("cuda") ? Cost::huge : Cost::tiny, "", is("cuda") ? 8 : 1); }

// A grid's second dimension and a 16-bit index both end there.
TEST_P(Cases, PassWithMoreThan65536Rows) {
  for (const char* filter : {"/m65600/", "/n70001/", "/m33000/"}) expect_cases_pass(device(), Cost::ordinary, filter);
}

// Dequantizing computes the same from the same bits, wherever they lie. The case list compares it with the reference.
TEST_P(Cases, RepackingChangesNoBitOfAnyWeight) {
  constexpr int64_t kRows = 35, kCols = 768;
  for (const Format& format : typical_formats()) {
    std::vector<std::vector<float>> decoded;
    for (const Residence residence : {Residence::prepared, Residence::borrowed}) {
      Rig rig(device(), Rig::Role::tested, 1);
      const Embed op{.table = rig.weights({{{format.name, kRows}}, kCols}, residence),
                     .y = rig.output(DType::f32, kRows, kCols)};
      rig.run(op);
      decoded.push_back(rig.read(op.y));
    }
    EXPECT_TRUE(decoded[0] == decoded[1]) << format.name;
  }
}

// The checker pretends to have 4 GiB, and a GPU meets these among its other cases.
using HostCases = OnDevice;
INSTANTIATE_TEST_SUITE_P(On, HostCases, testing::Values("cpu"), OnDevice::label);

TEST_P(HostCases, PassOnAnExpertStackOver4GiB) {
  for (const char* filter : {"3of512/,/m48/", "3of512/,borrowed"}) expect_cases_pass(device(), Cost::huge, filter);
}

}  // namespace
}  // namespace bitmill::selftest
