// `bitmill list`: the models in the Hugging Face cache.
#include <fmt/core.h>

#include <algorithm>

#include "apps/command.h"
#include "apps/output.h"
#include "base/printable.h"
#include "io/hub/cached_models.h"
#include "models/weight_store.h"

namespace bitmill::cli {
namespace {

class List final : public Command {
 public:
  void declare(Options& /*options*/) override {}

  void run() override {
    const std::vector<CachedModel> models = cached_models();
    size_t width = 0;
    for (const CachedModel& model : models) width = std::max(width, model.name.size());
    for (const CachedModel& model : models) {
      print(fmt::format("{:<{}}  {:>10}{}\n", printable(model.name, 1000), width, memory_text(model.bytes),
                        model.whole ? "" : "  incomplete"));
    }
    if (models.empty()) note("the cache holds no model; bitmill pull NAME fetches one");
  }
};

}  // namespace

std::unique_ptr<Command> make_list() { return std::make_unique<List>(); }

}  // namespace bitmill::cli
