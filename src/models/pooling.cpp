// Reads how a checkpoint pools, and pools on the host.
#include "models/pooling.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "io/paths.h"
#include "models/builder.h"

namespace bitmill {
namespace {

/// The file does not say whether to normalise. llama.cpp always does.
Pooling read_gguf_pooling(const Settings& settings) {
  return {settings.count("pooling_type") == 1 ? Pooling::Kind::mean : Pooling::Kind::first_token, true};
}

Pooling::Kind read_kind(const std::filesystem::path& file) {
  const Json config = read_json_file(file);
  std::string mode;
  reading_json(file.string(), [&] {
    mode = config.value("pooling_mode", "");
    if (!mode.empty()) return;
    for (const auto& entry : config.items()) {  // older files have a switch for each mode
      if (!entry.key().starts_with("pooling_mode_") || !entry.value().get<bool>()) continue;
      mode += (mode.empty() ? "" : " with ") + entry.key();
    }
  });
  if (mode == "mean" || mode == "pooling_mode_mean_tokens") return Pooling::Kind::mean;
  if (mode == "cls" || mode == "pooling_mode_cls_token") return Pooling::Kind::first_token;
  fail(ErrorKind::unsupported, "{} asks for the pooling '{}'; only mean and CLS are supported", file.string(), mode);
}

}  // namespace

std::vector<float> Pooling::apply(std::span<const float> rows, int64_t width) const {
  if (kind == Kind::first_token) rows = rows.first(width);
  std::vector<double> sum(width);
  for (int64_t i = 0; i < std::ssize(rows); ++i) sum[i % width] += rows[i];
  const double length = std::sqrt(std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0));
  const int64_t tokens = std::ssize(rows) / width;
  const double divisor = normalize ? std::max(length, 1e-12) : static_cast<double>(tokens);
  std::vector<float> pooled(width);
  std::ranges::transform(sum, pooled.begin(), [&](double value) { return static_cast<float>(value / divisor); });
  return pooled;
}

Pooling read_pooling(Builder& model) {
  if (model.settings().is_gguf()) return read_gguf_pooling(model.settings());
  const Checkpoint& checkpoint = model.checkpoint();
  const auto list = checkpoint.folder() / "modules.json";
  auto config = checkpoint.folder() / "1_Pooling" / "config.json";
  std::error_code ignored;
  Pooling pooling;
  bool listed = false;
  if (exists(list, ignored)) {
    reading_json(list.string(), [&] {
      for (const Json& module : read_json_file(list)) {
        const auto type = module.at("type").get<std::string>();
        if (type.ends_with(".Pooling")) {
          const auto name =
              (std::filesystem::path(module.at("path").get<std::string>()) / "config.json").lexically_normal();
          if (!is_inner_path(name.native())) {
            fail(ErrorKind::bad_file, "{} names {}, which is outside its folder", list.string(), name.string());
          }
          config = checkpoint.folder() / name;
          listed = true;
        } else if (type.ends_with(".Normalize")) {
          pooling.normalize = true;
        } else if (!type.ends_with(".Transformer")) {
          fail(ErrorKind::unsupported, "{} lists the module {}, which is not supported", list.string(), type);
        }
      }
    });
  }
  if (listed || exists(config, ignored)) pooling.kind = read_kind(config);
  model.state("pooling_type", pooling.kind == Pooling::Kind::mean ? 1 : 2);
  return pooling;
}

}  // namespace bitmill
