#include "io/checkpoint.h"

#include <algorithm>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "io/limits.h"
#include "io/mlx.h"
#include "io/mxfp4_blocks.h"
#include "io/packed/layers.h"
#include "io/safetensors.h"
#include "io/shards.h"

namespace bitmill {

namespace fs = std::filesystem;

namespace {

/// A damaged offset or shape would otherwise pass for weights. Tied tensors may share all of their bytes.
void refuse_overlap(const std::vector<StoredTensor>& tensors, const fs::path& file) {
  std::map<std::pair<const std::byte*, int64_t>, const StoredTensor*> by_place;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes > 0) by_place.emplace(std::pair(tensor.matrix.streams[0], tensor.bytes), &tensor);
  }
  const StoredTensor* before = nullptr;
  for (const auto& [place, tensor] : by_place) {
    if (before != nullptr && before->matrix.streams[0] + before->bytes > place.first) {
      fail(ErrorKind::bad_file, "{} is corrupt: tensors {} and {} overlap", file.string(), before->name, tensor->name);
    }
    before = tensor;
  }
}

}  // namespace

struct Checkpoint::State {
  CheckpointKind kind = CheckpointKind::safetensors;
  fs::path path;
  fs::path folder;
  std::deque<MappedFile> files;
  bool is_outline = false;
  std::vector<std::string> headers;  // an outline has these in place of files
  GgufMetadata metadata;
  Json config = Json::object();
  std::vector<StoredTensor> tensors;
  std::vector<StoredTensor> parts;  // scales, biases and zeros: found by name, but not listed
  packed::Layers packed;
  std::map<std::string_view, const StoredTensor*> by_name;

  explicit State(fs::path opened) : path(std::move(opened)) {
    reading([&] { open(); });
  }

  State(fs::path planned, std::vector<std::string> gguf_headers)
      : path(std::move(planned)), folder(path), is_outline(true), headers(std::move(gguf_headers)) {
    if (headers.empty()) {
      read_config();
      return;
    }
    kind = CheckpointKind::gguf;
    folder = path.parent_path();
    for (const std::string& header : headers) {
      std::optional<Gguf> gguf = read_gguf_header(header, path.string());
      invariant(gguf.has_value(), "an outline is made of whole headers");
      if (&header == headers.data()) metadata = std::move(gguf->metadata);
      std::ranges::move(gguf->tensors, std::back_inserter(tensors));
    }
    index();
  }

  void require_intact() const {
    for (const MappedFile& file : files) file.require_intact();
  }

  void reading(const std::function<void()>& body) const {
    try {
      body();
    } catch (const std::exception&) {
      require_intact();
      throw;
    }
    require_intact();
  }

  void open() {
    if (std::error_code ignored; fs::is_directory(path, ignored)) {
      folder = path;
      open_folder();
    } else {
      folder = path.has_parent_path() ? path.parent_path() : ".";
      open_file(path);
    }
    if (kind == CheckpointKind::safetensors) {
      read_config();
      parts = join_mlx_layers(tensors, config);
      join_mxfp4_blocks(tensors, parts);
      packed.join(tensors, parts, config);
    }
    index();
  }

  void index() {
    for (const auto* list : {&tensors, &parts}) {
      for (const StoredTensor& tensor : *list) {
        if (!by_name.emplace(tensor.name, &tensor).second) {
          fail(ErrorKind::bad_file, "{} holds the tensor {} twice", path.string(), tensor.name);
        }
      }
    }
  }

  [[nodiscard]] bool has_file(const char* name) const {
    std::error_code ignored;
    return fs::exists(folder / name, ignored);
  }

  void add(std::vector<StoredTensor> more) {
    if (std::ssize(tensors) + std::ssize(more) > limits::kTensors) {
      fail(ErrorKind::bad_file, "{} exceeds the limit of {} tensors", path.string(), limits::kTensors);
    }
    refuse_overlap(more, files.back().path());
    std::move(more.begin(), more.end(), std::back_inserter(tensors));
  }

  /// sentence-transformers keeps each layer that follows the pooling in a folder, whose name its tensors get in front.
  void open_dense_modules() {
    for (const std::string module : {"2_Dense/", "3_Dense/"}) {
      const std::string name = module + "model.safetensors";
      if (!has_file(name.c_str())) continue;
      std::vector<StoredTensor> more = read_safetensors(files.emplace_back(folder / name));
      for (StoredTensor& tensor : more) tensor.name.insert(0, module);
      add(std::move(more));
    }
  }

  void open_folder() {
    for (const fs::path& file : safetensors_files(folder)) add(read_safetensors(files.emplace_back(file)));
    if (!files.empty()) return open_dense_modules();
    const std::vector<std::string> models = gguf_models(names_in(folder, ".gguf"));
    if (models.size() > 1) {
      fail(ErrorKind::bad_file, "{} holds {} GGUF models; name one, such as {}", path.string(), models.size(),
           (folder / models[0]).string());
    }
    if (models.size() == 1) return open_file(folder / models[0]);
    const auto descriptions = {"config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"};
    if (std::none_of(descriptions.begin(), descriptions.end(), [&](const char* name) { return has_file(name); })) {
      fail(ErrorKind::bad_file, "{} holds no model: no .gguf, .safetensors, config.json or tokenizer.json",
           path.string());
    }
  }

  void open_file(const fs::path& name) {
    const MappedFile& file = files.emplace_back(name);
    if (file.text().starts_with("GGUF") || name.extension() == ".gguf") return open_gguf(file);
    if (name.filename() == "tokenizer.json") return;
    const std::optional<ShardName> shard = ShardName::parse(name.filename().string());
    if (!shard) return add(read_safetensors(file));
    files.clear();
    for (const fs::path& sibling : all_shards(folder, *shard)) add(read_safetensors(files.emplace_back(sibling)));
  }

  void open_gguf(const MappedFile& file) {
    kind = CheckpointKind::gguf;
    Gguf gguf = read_gguf(file);
    const int64_t count = gguf.metadata.integer("split.count").value_or(1);
    if (count <= 1) {
      metadata = std::move(gguf.metadata);
      return add(std::move(gguf.tensors));
    }
    if (count > limits::kShards) {
      fail(ErrorKind::bad_file, "{} claims {} shards; the limit is {}", file.path().string(), count, limits::kShards);
    }
    const std::optional<ShardName> shard = ShardName::parse(file.path().filename().string());
    if (!shard || shard->count != count) {
      fail(ErrorKind::bad_file, "{} is one of {} shards; to be found, they need names like model-00001-of-{:05}.gguf",
           file.path().string(), count, count);
    }
    files.clear();
    open_gguf_shards(*shard);
  }

  void open_gguf_shards(const ShardName& shard) {
    for (const fs::path& sibling : all_shards(folder, shard)) {
      Gguf gguf = read_gguf(files.emplace_back(sibling));
      if (gguf.metadata.integer("split.no") != std::ssize(files) - 1 ||
          gguf.metadata.integer("split.count") != shard.count) {
        fail(ErrorKind::bad_file, "{} is not shard {} of {}, whatever its name says", sibling.string(), files.size(),
             shard.count);
      }
      if (files.size() == 1) metadata = std::move(gguf.metadata);
      add(std::move(gguf.tensors));
    }
    const int64_t expected = metadata.integer("split.tensors.count").value_or(std::ssize(tensors));
    if (expected != std::ssize(tensors)) {
      fail(ErrorKind::bad_file, "the shards of {} hold {} tensors, not {}; they may come from different models",
           path.string(), tensors.size(), expected);
    }
  }

  void read_config() {
    if (!has_file("config.json")) return;
    const fs::path file = folder / "config.json";
    config = read_json_file(file);
    if (!config.is_object()) fail(ErrorKind::bad_file, "{} is not a JSON object", file.string());
  }
};

Checkpoint::Checkpoint(const fs::path& path) : state_(std::make_unique<const State>(path)) {}
Checkpoint::Checkpoint(std::unique_ptr<const State> state) : state_(std::move(state)) {}
Checkpoint::~Checkpoint() = default;
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;

Checkpoint Checkpoint::outline(const fs::path& path, std::vector<std::string> gguf_headers) {
  return Checkpoint(std::make_unique<const State>(path, std::move(gguf_headers)));
}

void Checkpoint::require_intact() const { state_->require_intact(); }
void Checkpoint::reading(const std::function<void()>& body) const { state_->reading(body); }

CheckpointKind Checkpoint::kind() const { return state_->kind; }
bool Checkpoint::is_outline() const { return state_->is_outline; }
const fs::path& Checkpoint::path() const { return state_->path; }
const fs::path& Checkpoint::folder() const { return state_->folder; }
const GgufMetadata& Checkpoint::metadata() const { return state_->metadata; }
const Json& Checkpoint::config() const { return state_->config; }
std::span<const StoredTensor> Checkpoint::tensors() const { return state_->tensors; }
bool Checkpoint::contains(std::string_view name) const { return state_->by_name.contains(name); }

std::vector<const MappedFile*> Checkpoint::files() const {
  std::vector<const MappedFile*> all;
  for (const MappedFile& file : state_->files) all.push_back(&file);
  return all;
}

const StoredTensor* Checkpoint::find(std::string_view name) const {
  const auto found = state_->by_name.find(name);
  if (found == state_->by_name.end()) return nullptr;
  if (found->second->matrix.format == nullptr) {
    fail(ErrorKind::unsupported, "{}: tensor {} {}", path().string(), name, found->second->refusal);
  }
  return found->second;
}

const StoredTensor& Checkpoint::tensor(std::string_view name) const {
  if (const StoredTensor* found = find(name)) return *found;
  if (tensors().empty()) {
    fail(ErrorKind::bad_file, "{} holds no weights in GGUF or safetensors form, so no tensor {}", path().string(),
         name);
  }
  if (const std::string refusal = packed::read_scheme(config()).refusal; !refusal.empty()) {
    fail(ErrorKind::unsupported, "{} has no tensor {}: it {}", path().string(), name, refusal);
  }
  fail(ErrorKind::bad_file, "{} has no tensor {}", path().string(), name);
}

OwnedMatrix Checkpoint::unpack(const Matrix& matrix, int threads) const {
  return state_->packed.unpack(matrix, threads);
}

void Checkpoint::release(const Matrix& matrix) const {
  for (int stream = 0; stream < kMaxStreams; ++stream) {
    const std::span range(matrix.streams[stream], static_cast<size_t>(matrix.rows * matrix.row_bytes(stream)));
    for (const MappedFile& file : state_->files) file.release(range);
  }
}

}  // namespace bitmill
