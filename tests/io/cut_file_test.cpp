// A mapped file that changes under its reader, in a process that has its own use for SIGBUS.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <fstream>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/parallel.h"
#include "io/checkpoint.h"
#include "io/temporary_folder.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

constexpr size_t kFileBytes = 1 << 20;

class CutFile : public TemporaryFolder {
 protected:
  fs::path filled(const char* name = "file") { return write(std::string(kFileBytes, 'x'), name); }

  /// A fault in a mapping that is not ours.
  void fault_elsewhere() {
    const fs::path path = filled("foreign");
    const void* mapping = mmap(nullptr, kFileBytes, PROT_READ, MAP_SHARED, open(path.c_str(), O_RDONLY), 0);
    fs::resize_file(path, 0);
    _exit(*static_cast<const volatile char*>(mapping));
  }
};

TEST_F(CutFile, ReadsAsZerosAndThenFails) {
  for (const size_t left : {size_t{0}, kFileBytes / 2, kFileBytes - 1}) {
    const MappedFile file(filled());
    const MappedFile other(filled("other"));
    file.require_intact();
    fs::resize_file(file.path(), left);
    parallel_for(4, [&](int64_t) { EXPECT_EQ(static_cast<size_t>(std::ranges::count(file.text(), 'x')), left); }, 4);
    EXPECT_THROW(file.require_intact(), Error);
    EXPECT_THROW(MappedFile::require_intact_at(&file.bytes().back()), Error);
    MappedFile::require_intact_at(other.bytes().data());
    MappedFile::require_intact_at(nullptr);
  }
}

TEST_F(CutFile, IsNoticedAfterItHasLostItsName) {
  const MappedFile file(filled());
  fs::resize_file(file.path(), 0);
  fs::remove(file.path());
  EXPECT_EQ(file.text().back(), 0);
  EXPECT_THROW(file.require_intact(), Error);
}

TEST_F(CutFile, ACopyOntoItIsNoticedButARenameIsHarmless) {
  fs::last_write_time(filled(), fs::file_time_type::clock::now() - std::chrono::hours(1));
  const MappedFile copied_onto(folder_ / "file");
  std::ofstream(copied_onto.path()) << std::string(kFileBytes, 'y');
  EXPECT_THROW(copied_onto.require_intact(), Error);

  const MappedFile replaced(filled());
  write("new");
  replaced.require_intact();
  EXPECT_EQ(replaced.text().back(), 'x');
}

TEST_F(CutFile, RewrittenMetadataStaysWithinTheFile) {
  const auto gguf = [](char length) {
    std::string bytes("GGUF\3\0\0\0", 8);
    const auto add_count = [&](char low) { bytes.append(1, low).append(7, '\0'); };
    for (const char count : {char{0}, char{1}, char{1}}) add_count(count);  // of tensors, keys, and the key's bytes
    bytes.append("k\x08\0\0\0", 5);
    add_count(length);
    return bytes + "v";
  };
  const Checkpoint checkpoint(write(gguf(1)));
  EXPECT_EQ(checkpoint.metadata().string("k"), "v");
  std::ofstream(checkpoint.path()) << gguf(100);
  EXPECT_THROW(static_cast<void>(checkpoint.metadata().string("k")), Error);
}

TEST_F(CutFile, TheHostKeepsItsOwnFaults) {
  const auto with_handler = [&](void (*handler)(int)) {
    std::signal(SIGBUS, handler);
    const MappedFile file(filled());
    fault_elsewhere();
  };
  EXPECT_EXIT(with_handler([](int) { _exit(42); }), testing::ExitedWithCode(42), "");
  EXPECT_EXIT(with_handler(SIG_DFL), testing::KilledBySignal(SIGBUS), "");
}

TEST_F(CutFile, TheHandlerLeavesWithTheLastFile) {
  const auto handler = [] {
    struct sigaction action{};
    sigaction(SIGBUS, nullptr, &action);
    return action.sa_handler;
  };
  const auto before = handler();
  {
    const MappedFile file(filled());
    EXPECT_NE(handler(), before);
  }
  EXPECT_EQ(handler(), before);
}

}  // namespace
}  // namespace bitmill
