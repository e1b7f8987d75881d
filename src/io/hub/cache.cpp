#include "io/hub/cache.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "base/mapped_file.h"
#include "base/printable.h"
#include "base/staging.h"
#include "base/strings.h"
#include "io/json.h"
#include "io/paths.h"

namespace bitmill::hub {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr auto kReportInterval = std::chrono::milliseconds(100);

/// -1 if there is no such file.
int64_t size_of_file(const fs::path& path) {
  std::error_code ignored;
  return static_cast<int64_t>(fs::file_size(path, ignored));
}

class Reporter {
 public:
  Reporter(const RemoteFile& file, const HubOptions& options)
      : name_(printable(file.name)), total_(file.size), options_(options) {}

  /// Holds back the total, which marks the end.
  void report(int64_t done) {
    if (!options_.progress || done >= total_ || Clock::now() < due_) return;
    due_ = Clock::now() + kReportInterval;
    options_.progress({name_, std::max<int64_t>(done, 0), total_});
  }

  void finish() const {
    if (options_.progress) options_.progress({name_, total_, total_});
  }

 private:
  std::string name_;
  int64_t total_;
  const HubOptions& options_;
  Clock::time_point due_;
};

/// A blob on its way, hashed as it is written. It takes up whatever an interrupted download left.
class PartialBlob final : public Sink {
 public:
  PartialBlob(const RemoteFile& remote, const fs::path& blob, Reporter& reporter)
      : remote_(remote),
        file_(blob, FileKind{}, Naming::resumable),
        digest_(empty_digest(remote)),
        reporter_(reporter) {
    if (file_.size() > remote.size) file_.resize(0);
    const MappedFile earlier(blob.string() + ".incomplete");
    while (size_ < std::ssize(earlier.text())) {
      const std::string_view piece = earlier.text().substr(size_, 16 << 20);
      digest_.update(piece);
      earlier.release(std::as_bytes(std::span(piece)));
      reporter_.report(size_ += std::ssize(piece));
    }
  }

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] bool is_right() const {
    return size_ == remote_.size && (remote_.hash.empty() || digest_.hex() == remote_.hash);
  }
  void tick() override { reporter_.report(size_); }
  void publish() { file_.publish(); }

  void append(std::string_view bytes) override {
    if (size_ + std::ssize(bytes) > remote_.size) {
      clear();
      fail(ErrorKind::network, "the download of {} runs past its size of {} bytes; try again", remote_.name,
           remote_.size);
    }
    file_.append(bytes);
    digest_.update(bytes);
    size_ += std::ssize(bytes);
  }

  void clear() override {
    file_.resize(0);
    digest_ = empty_digest(remote_);
    size_ = 0;
  }

 private:
  static Digest empty_digest(const RemoteFile& remote) {
    if (remote.hash.size() == 64) return Digest(Digest::Kind::sha256);
    Digest git_object(Digest::Kind::sha1);
    git_object.update(fmt::format("blob {}", remote.size) + '\0');
    return git_object;
  }

  const RemoteFile& remote_;
  StagedFile file_;
  Digest digest_;
  int64_t size_ = 0;
  Reporter& reporter_;
};

/// Other ETags need be unique only for one address, so two shards could share one. Such a blob is named by its address.
std::string blob_name(const RemoteFile& file) {
  if (!file.hash.empty()) return file.hash;
  Digest address(Digest::Kind::sha1);
  address.update(file.url);
  return "unhashed-" + address.hex();
}

void download_blob(Remote& remote, const RemoteFile& file, const fs::path& partial, const fs::path& blob,
                   Reporter& reporter) {
  PartialBlob sink(file, blob, reporter);
  std::error_code error;
  if (const uintmax_t room = fs::space(partial, error).available;
      !error && room < static_cast<uintmax_t>(file.size - sink.size())) {
    fail(ErrorKind::bad_file, "{} needs {} MB more, but {} has {} MB free; make room, or set HF_HOME", file.name,
         (file.size - sink.size()) / 1'000'000, blob.parent_path().string(), room / 1'000'000);
  }
  // The second try is from the start, in case it was the resumed part that was wrong.
  for (int attempt = 0; attempt < 2; ++attempt) {
    if (sink.size() < file.size) remote.download(file, sink);
    if (sink.is_right()) return sink.publish();
    sink.clear();
  }
  fs::remove(partial, error);
  fail(ErrorKind::network, "the download of {} does not match its size and hash, twice; try again later", file.name);
}

}  // namespace

Cache::Cache(const fs::path& root, std::string repo)
    : folder_(root / ("models--" + repo.replace(repo.find('/'), 1, "--"))) {}

bool Cache::has(const std::string& commit, const std::string& name) const {
  return size_of_file(snapshot(commit) / name) >= 0;
}

std::string Cache::cached_commit() const {
  const fs::path ref = folder_ / "refs" / "main";
  const std::string commit(size_of_file(ref) > 0 ? trimmed(read_file(ref)) : "");
  return is_hash(commit, 40) ? commit : "";
}

std::optional<Listing> Cache::remembered_listing() const {
  Listing listing{cached_commit()};
  const fs::path path = folder_ / ".bitmill" / listing.commit;
  if (listing.commit.empty() || size_of_file(path) < 0) return std::nullopt;
  const std::string text = read_file(path);
  for (size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
    if (std::string name = text.substr(start, end - start); is_inner_path(name))
      listing.files.push_back(std::move(name));
  }
  return listing;
}

std::optional<Listing> Cache::present_listing() const {
  Listing listing{cached_commit()};
  if (listing.commit.empty()) return std::nullopt;
  const fs::path folder = snapshot(listing.commit);
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (size_of_file(entry->path()) >= 0) listing.files.push_back(entry->path().lexically_relative(folder).string());
  }
  std::sort(listing.files.begin(), listing.files.end());
  return listing;
}

void Cache::remember(const Listing& listing) const {
  const auto write = [](const fs::path& path, const std::string& text) {
    make_folders(path.parent_path());
    write_file(path, text);
  };
  std::string names;
  for (const std::string& name : listing.files) names += name + '\n';
  write(folder_ / ".bitmill" / listing.commit, names);
  write(folder_ / "refs" / "main", listing.commit);
}

void Cache::add(Remote& remote, const std::string& commit, const std::string& name, const HubOptions& options) const {
  const RemoteFile file = remote.describe(commit, name);
  const fs::path blob = folder_ / "blobs" / blob_name(file);
  const fs::path partial = blob.string() + ".incomplete";
  const fs::path link = snapshot(commit) / name;
  for (const fs::path& folder : {blob.parent_path(), link.parent_path(), locks()}) make_folders(folder);

  Reporter reporter(file, options);
  FileLock lock(locks() / (blob_name(file) + ".lock"));
  while (!lock.try_lock()) {  // Another process is at it: show its progress.
    reporter.report(size_of_file(partial));
    std::this_thread::sleep_for(kReportInterval);
  }
  if (!has(commit, name)) {
    if (size_of_file(blob) != file.size) download_blob(remote, file, partial, blob, reporter);
    std::error_code error;
    fs::remove(link, error);  // it may dangle
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
    if (error) fs::rename(blob, link, error);  // a file system without links
    if (error) fail(ErrorKind::bad_file, "cannot create {}: {}", link.string(), error.message());
  }
  reporter.finish();
}

}  // namespace bitmill::hub
