// Outputs appear whole, and take the place of nothing but their own kind.
#include "base/staging.h"

#include <gtest/gtest.h>

#include <iterator>

#include "base/error.h"
#include "io/json.h"
#include "io/temporary_folder.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

constexpr FileKind kNote{"a note", "note"};

class Staging : public TemporaryFolder, public testing::WithParamInterface<Naming> {
 protected:
  [[nodiscard]] int64_t entries() const { return std::distance(fs::recursive_directory_iterator(folder_), {}); }
};

TEST_P(Staging, AFileReplacesAnotherOnlyWhenPublished) {
  const fs::path path = write("note: old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  StagedFile(path, kNote, GetParam()).write(0, "dropped");
  EXPECT_EQ(read_file(path), "note: old");
  EXPECT_EQ(entries(), 1);

  StagedFile file(path, kNote, GetParam());
  file.append("note: ");
  file.append("new");
  file.publish();
  EXPECT_EQ(read_file(path), "note: new");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(entries(), 1);
}

TEST_P(Staging, OtherKindsAndReadOnlyFilesStay) {
  fs::create_symlink(write("precious", "other"), folder_ / "link");
  fs::permissions(write("note", "locked"), fs::perms::owner_read);
  fs::create_symlink("loop", folder_ / "loop");
  for (const char* name : {"other", "link", "locked", "loop", "", "."}) {
    EXPECT_THROW(StagedFile(folder_ / name, kNote, GetParam()).publish(), Error) << name;
  }
  {
    StagedFile file(folder_ / "late", kNote, GetParam());
    write("came meanwhile", "late");
    EXPECT_THROW(file.publish(), Error);
  }
  EXPECT_EQ(read_file(folder_ / "link") + read_file(folder_ / "locked"), "preciousnote");
  EXPECT_EQ(read_file(folder_ / "late"), "came meanwhile");
  EXPECT_EQ(entries(), 5);
}

TEST_P(Staging, ALinkStaysALink) {
  fs::create_symlink("absent", folder_ / "link");
  for (const char* text : {"note 1", "note 2"}) {
    StagedFile file(folder_ / "link", kNote, GetParam());
    file.append(text);
    file.publish();
    EXPECT_TRUE(fs::is_symlink(folder_ / "link"));
    EXPECT_EQ(read_file(folder_ / "absent"), text);
  }
}

TEST_P(Staging, AFolderAppearsWhole) {
  StagedFolder folder(folder_ / "out/", GetParam());
  folder.add("a").write(0, "1");
  folder.add("deep/b").write(0, "2");
  EXPECT_FALSE(fs::exists(folder_ / "out"));
  folder.publish();
  EXPECT_EQ(read_file(folder_ / "out/a") + read_file(folder_ / "out/deep/b"), "12");
  EXPECT_EQ(entries(), 4);
}

TEST_P(Staging, AFolderThatFillsMeanwhileIsLeftAlone) {
  for (const bool existed : {false, true}) {
    if (existed) fs::remove(folder_ / "out/b");
    {
      StagedFolder folder(folder_ / "out", GetParam());
      folder.add("a").write(0, "ours");
      folder.add("b").write(0, "ours");
      make_folders(folder_ / "out");
      write("theirs", "out/b");
      EXPECT_THROW(folder.publish(), Error);
    }
    EXPECT_EQ(read_file(folder_ / "out/b"), "theirs");
    EXPECT_EQ(entries(), 2);
  }
}

INSTANTIATE_TEST_SUITE_P(Both, Staging, testing::Values(Naming::none_if_possible, Naming::hidden));

}  // namespace
}  // namespace bitmill
