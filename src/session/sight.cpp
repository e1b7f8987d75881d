// An image is decoded by whoever prepares its request, so that a bad one fails that request alone. The tower runs only
// when the engine reaches rows that the prefix cache lacks.
#include "session/sight.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <list>
#include <mutex>

#include "base/digest.h"
#include "base/error.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "media/image/decode.h"
#include "media/image/header.h"
#include "media/image/resize.h"

namespace bitmill {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;
constexpr int64_t kRecentBytes = 256 << 20;
// A tiny file can become megabytes of views. Beyond this, requests wait without theirs, and decode again when they run.
constexpr int64_t kWaitingBytes = 256 << 20;

std::string name_of(size_t index) { return fmt::format("image {}", index + 1); }

std::vector<const std::string*> files_of(const Conversation& conversation) {
  std::vector<const std::string*> files;
  for (const Message& message : conversation.messages) {
    for (const Image& image : message.images) files.push_back(&image.file);
  }
  return files;
}

std::vector<Pixels> views_of(std::string_view file, std::string_view name, const Tower& tower) {
  Pixels image = decode_image(file, name);
  const Framing framing = tower.frame(image.size);
  for (const Extent& size : framing.resizes) image = resized(std::move(image), size, tower.filter);
  std::vector<Pixels> views;
  for (const ImageView& view : framing.views)
    views.push_back(resized(cropped(image, view.region), view.size, tower.filter));
  return views;
}

/// [time, row, column] of each row of the grid.
std::vector<int32_t> positions_in(Extent grid) {
  std::vector<int32_t> positions(kPositionAxes * grid.area());
  for (int64_t i = 0; i < grid.area(); ++i) {
    positions[grid.area() + i] = static_cast<int32_t>(i / grid.width);
    positions[2 * grid.area() + i] = static_cast<int32_t>(i % grid.width);
  }
  return positions;
}

}  // namespace

/// The vectors of the latest views. They spare each turn of a chat the decoding of its earlier images, and the tower
/// wherever a cached prefix ends before or within one.
class Sight::Recent {
 public:
  using Vectors = std::shared_ptr<const std::vector<float>>;

  Vectors find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void add(const std::string& key, const std::vector<float>& vectors) {
    const std::scoped_lock lock(mutex_);
    entries_.emplace_front(key, std::make_shared<const std::vector<float>>(vectors));
    for (bytes_ += bytes_of(entries_.front()); bytes_ > kRecentBytes; entries_.pop_back())
      bytes_ -= bytes_of(entries_.back());
  }

  std::atomic<int64_t> waiting_bytes = 0;

 private:
  using Entry = std::pair<std::string, Vectors>;

  // Small ones count for more, which keeps the list short.
  static int64_t bytes_of(const Entry& entry) { return std::max<int64_t>(std::ssize(*entry.second) * 4, 1 << 17); }

  std::mutex mutex_;
  std::list<Entry> entries_;  // the latest first
  int64_t bytes_ = 0;
};

/// An image of a request, which its spans share.
struct Sight::Picture {
  std::string file;
  std::string name;
  std::string digest;         // of the file and the request's scope
  std::vector<Pixels> views;  // that have yet to run; there may be none
  std::shared_ptr<void> charge;

  [[nodiscard]] std::string key(size_t view) const { return fmt::format("{}/{}/", digest, view); }
};

Sight::Sight(const LoadedModel& model, std::string_view source, const ModelOptions& options)
    : tower_(model, source, options),
      threads_(options.threads > 0 ? options.threads : usable_cores()),
      step_rows_(model.device().preferred_step_rows()),
      recent_(std::make_shared<Recent>()) {}

Sight::~Sight() = default;

Prompt Sight::prompt(const Conversation& conversation, const ModelText& text) {
  const std::vector<const std::string*> files = files_of(conversation);
  if (files.empty()) return text.prompt(conversation);
  if (files.size() > kMaxImages)
    fail(kInvalid, "the conversation has {} images; the limit is {}", files.size(), kMaxImages);
  const Tower& tower = tower_.get();
  if (std::ssize(text.encode(tower.placeholder, {.add_special = false})) >
          std::ranges::count(tower.placeholder, '<') + 1 ||
      tower.pools) {
    fail(kInvalid, "the model reads no images in a chat: its tokenizer has no tokens for them");
  }
  ImageMarkup markup{tower.placeholder, text.token_of(tower.row_token).value_or(0)};
  int64_t pixels = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const Extent size = read_image_header(*files[i], name_of(i)).upright();
    pixels += size.area();
    if (pixels > kMaxPixelsInAll) fail(kInvalid, "the images have over {} pixels in all; shrink them", kMaxPixelsInAll);
    Framing framing = tower.frame(size);
    std::vector<ImageMarkup::Piece>& pieces = markup.images.emplace_back();
    for (ImageView& view : framing.views)
      pieces.push_back({std::move(view.before), tower.output_grid(view.size).area()});
    pieces.push_back({std::move(framing.after)});
  }
  return text.prompt(conversation, markup);
}

std::vector<EmbeddingSpan> Sight::spans(const Conversation& conversation, const Prompt& prompt,
                                        const std::string& scope) {
  const std::vector<const std::string*> files = files_of(conversation);
  std::vector<EmbeddingSpan> spans;
  for (size_t i = 0; i < files.size(); ++i) {
    const Tower& tower = tower_.get();
    Digest digest(Digest::Kind::sha256);
    digest.update(fmt::format("{} {}", scope.size(), scope));
    digest.update(*files[i]);
    const auto picture = std::make_shared<Picture>(Picture{*files[i], name_of(i), digest.hex()});
    const Framing framing = tower.frame(read_image_header(picture->file, picture->name).upright());
    bool is_known = true;
    int64_t bytes = 0;
    for (size_t view = 0; view < framing.views.size(); ++view) {
      const Extent grid = tower.output_grid(framing.views[view].size);
      const auto compute = [this, picture, view] { return vectors_of(*picture, view); };
      spans.push_back({.first = prompt.image_rows[i][view],
                       .positions = tower.grid_positions ? positions_in(grid) : std::vector<int32_t>(),
                       .deferred = {grid.area(), picture->key(view), std::async(std::launch::deferred, compute)}});
      is_known = recent_->find(picture->key(view)) && is_known;
      bytes += framing.views[view].size.area() * Pixels::kChannels;
    }
    if (is_known) continue;
    picture->views = views_of(picture->file, picture->name, tower);
    const bool has_room = recent_->waiting_bytes.fetch_add(bytes) + bytes <= kWaitingBytes;
    picture->charge = {nullptr, [recent = recent_, bytes](void*) { recent->waiting_bytes -= bytes; }};
    if (has_room) continue;
    picture->views.clear();
    picture->charge.reset();
  }
  std::ranges::sort(spans, {}, &EmbeddingSpan::first);
  return spans;
}

std::vector<float> Sight::vectors_of(Picture& picture, size_t view) {
  if (const Recent::Vectors known = recent_->find(picture.key(view))) return *known;
  if (picture.views.empty()) picture.views = views_of(picture.file, picture.name, tower_.get());
  std::vector<float> vectors = tower_.run({&picture.views[view], 1});
  recent_->add(picture.key(view), vectors);
  if (view + 1 == picture.views.size()) {
    picture.views.clear();
    picture.charge.reset();
  }
  return vectors;
}

std::vector<std::vector<float>> Sight::embed(std::span<const std::string> files) {
  const Tower& tower = tower_.get();
  if (!tower.pools)
    fail(ErrorKind::unsupported, "the model's vision tower is for a chat; only CLIP and SigLIP embed images");
  for (size_t i = 0; i < files.size(); ++i) read_image_header(files[i], name_of(i));
  const auto at_once = static_cast<size_t>(ceil_div(2 * step_rows_, tower.patch_grid(tower.largest_view).area()));
  std::vector<std::vector<float>> vectors;
  while (vectors.size() < files.size()) {
    const size_t first = vectors.size();
    std::vector<Pixels> views(std::min(at_once, files.size() - first));
    parallel_for(
        std::ssize(views),
        [&](int64_t i) { views[i] = std::move(views_of(files[first + i], name_of(first + i), tower)[0]); }, threads_);
    const std::vector<float> rows = tower_.run(views);
    if (!std::ranges::all_of(rows, [](float value) { return std::isfinite(value); })) fail_not_finite();
    for (size_t i = 0; i < views.size(); ++i) {
      const auto row = std::span(rows).subspan(i * tower.output_width, tower.output_width);
      Pooling{.normalize = true}.finish(vectors.emplace_back(row.begin(), row.end()));
    }
  }
  return vectors;
}

}  // namespace bitmill
