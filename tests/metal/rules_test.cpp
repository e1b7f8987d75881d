// What the verifier, the checker and the printer refuse for an Apple GPU.
#include <gtest/gtest.h>

#include "backends/sim/sim_device.h"
#include "base/error.h"
#include "gpu/lang/builder.h"
#include "gpu/lang/simd_matrix.h"
#include "gpu/msl/printer.h"

namespace bitmill::gpu {
namespace {

/// Generates, prints and runs one block of two warps. Returns the error, if there is one.
std::string error_of(const std::function<void(KernelBuilder&)>& body, const Target& target = kApple) {
  try {
    KernelBuilder k("planted", target, {2 * kWarpSize});
    body(k);
    const Kernel kernel = k.finish();
    print_msl(kernel);
    const auto runtime = make_sim_runtime({.profile = "apple"});
    const auto loaded = runtime->load(kernel);
    runtime->launch(std::array{Launch{loaded.get(), {1, 1}}}, {});
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void expect_error(const std::string& error, const char* part) {
  EXPECT_NE(error.find(part), std::string::npos) << error;
}

void square(KernelBuilder& k, bool sync_before, bool sync_after, U32 shift = 0) {
  const Ptr<float> own = k.shared<float>(2 * 128) + k.warp() * 128;
  (own + k.lane() * 2).store({1.0F, 2.0F});
  if (sync_before) k.sync_warp();
  const SimdMatrix matrix = simd_load(own + shift, 8);
  simd_store(own + 64, 8, simd_multiply(matrix, matrix));
  if (sync_after) k.sync_warp();
  (own + 64 + k.lane() * 2).store({0.0F, 0.0F});
}

TEST(AppleRules, NoLaneOwnsAnElementOfAMatrix) {
  EXPECT_EQ(error_of([](KernelBuilder& k) { square(k, true, true); }), "");
  expect_error(error_of([](KernelBuilder& k) { square(k, false, true); }), "race");
  expect_error(error_of([](KernelBuilder& k) { square(k, true, false); }), "race");
  expect_error(error_of([](KernelBuilder& k) { square(k, true, true, k.lane() % 2 * 2); }), "divergent");
  expect_error(error_of([](KernelBuilder& k) { square(k, true, true); }, kH100), "needs an Apple GPU");
}

TEST(AppleRules, AllThreadsMeetAtTheSameBarrier) {
  expect_error(error_of([](KernelBuilder& k) { k.sync_threads(1, kWarpSize); }), "does not have this op");
  expect_error(
      error_of([](KernelBuilder& k) { k.when(k.warp() == 0, [&] { k.sync_block(); }, [&] { k.sync_block(); }); }),
      "another barrier");
}

TEST(AppleRules, BlocksAreSmallAndApart) {
  expect_error(error_of([](KernelBuilder& k) { k.fence(); }), "does not have this op");
  expect_error(error_of([](KernelBuilder& k) { k.shared<uint8_t>((32 << 10) + 1); }), "gives a block 32768");
}

TEST(AppleRules, AnAddressIsNoNumber) {
  const auto store_own_address = [](KernelBuilder& k) {
    k.global<uint32_t>("y").store(convert<uint32_t>(k.scalar<uint64_t>("y")));
  };
  expect_error(error_of(store_own_address), "cannot mix an address with numbers");
}

}  // namespace
}  // namespace bitmill::gpu
