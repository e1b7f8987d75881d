// A fixture for tests that run on each of several devices.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "backends/devices.h"
#include "bitmill/error.h"

namespace bitmill {

/// The parameter is the device's name. A GPU that the machine lacks skips the test.
class OnDevice : public testing::TestWithParam<std::string> {
 public:
  static auto all() { return testing::Values("ref", "cpu", "sim:hopper", "sim:rtx", "cuda", "cuda:sm_80"); }

  static std::string label(const testing::TestParamInfo<std::string>& info) {
    std::string name = info.param;
    std::ranges::replace(name, ':', '_');
    return name;
  }

 protected:
  void SetUp() override {
    try {
      device_ = open_device(GetParam(), 2);
    } catch (const Error& error) {
      if (!is("cuda")) throw;
      GTEST_SKIP() << error.what();
    }
  }

  static bool is(std::string_view kind) { return GetParam().starts_with(kind); }
  Device& device() { return *device_; }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace bitmill
