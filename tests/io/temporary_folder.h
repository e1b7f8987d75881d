// A fixture with a folder of its own.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/staging.h"

namespace bitmill {

class TemporaryFolder : public testing::Test {
 protected:
  void SetUp() override { make_folders(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path write(std::string_view content, const char* name = "file") {
    write_file(folder_ / name, content);
    return folder_ / name;
  }

  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("bitmill-" + std::to_string(std::random_device()()));
};

}  // namespace bitmill
