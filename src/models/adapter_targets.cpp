#include "models/adapter_targets.h"

#include <algorithm>
#include <string>

#include "base/error.h"
#include "models/builder.h"
#include "models/reorder.h"

namespace bitmill {
namespace {

/// A matrix as the family's table knows it.
struct LayerMatrix {
  int64_t layer = 0;
  const TensorName* name = nullptr;
};

/// Every way to spell it in one kind of file.
std::vector<std::string> spellings(const Family& family, const LayerMatrix& matrix, bool is_gguf) {
  if (is_gguf) return {fmt::format("blk.{}.{}", matrix.layer, matrix.name->gguf)};
  std::vector<std::string> all;
  for (const char* root : model_roots()) {
    for (const std::string& layers : family.hf_names("blk")) {
      for (const std::string& name : expand(matrix.name->hf)) {
        all.push_back(fmt::format("{}{}.{}.{}", root, layers, matrix.layer, name));
      }
    }
  }
  return all;
}

struct Candidate {
  std::string_view name;  // in the family's table
  Matrix matrix;
};

/// By what an adapter of one kind calls them: the stored matrices, and the pieces that the family has cut from them.
std::map<std::string, Candidate> candidates(Builder& model, bool is_gguf) {
  const Family& family = model.settings().family();
  std::map<std::string, Candidate> found;
  const auto offer = [&](const LayerMatrix& place, const Matrix& matrix) {
    for (const std::string& spelling : spellings(family, place, is_gguf)) {
      found.try_emplace(spelling, Candidate{place.name->gguf, matrix});
    }
  };
  for (const TensorName& name : family.tensors) {
    const std::string weight = std::string(name.gguf) + ".weight";
    for (const Inventory::Tensor& read : model.inventory().tensors) {
      if (read.name == weight && read.layer >= 0 && read.shape.size() == 2) offer({read.layer, &name}, read.parts[0]);
    }
    for (int64_t layer = 0; layer < model.layers(); ++layer) {
      for (const std::string& own : spellings(family, {layer, &name}, model.settings().is_gguf())) {
        if (const StoredTensor* stored = model.checkpoint().find(own + ".weight"))
          offer({layer, &name}, stored->matrix);
      }
    }
  }
  return found;
}

/// Undoes the rewrites that only the adapter has, and makes those that only the checkpoint has.
LowRankUpdate reordered(LowRankUpdate update, Builder& model, std::string_view name, Flavor kind) {
  for (const Change change : {Change::paired_rows, Change::dealt_rows, Change::dealt_columns}) {
    const bool wanted = model.is_rewritten(change, name);
    if (wanted == model.settings().family().rewrites_in(kind, change, name)) continue;
    const bool of_columns = change == Change::dealt_columns;
    const auto order = order_after(change, !wanted, model.inventory(), of_columns ? update.inputs : update.outputs);
    const std::vector<float> old = of_columns ? update.a : update.b;
    for (int64_t i = 0; i < std::ssize(order); ++i) {
      for (int64_t r = 0; r < update.rank; ++r) {
        if (of_columns) {
          update.a[r * update.inputs + i] = old[r * update.inputs + order[i]];
        } else {
          update.b[i * update.rank + r] = old[order[i] * update.rank + r];
        }
      }
    }
  }
  return update;
}

}  // namespace

std::vector<AdaptedTensor> find_adapted_tensors(Builder& model, std::span<const Adapter> adapters) {
  std::vector<AdaptedTensor> tensors;
  for (int64_t index = 0; index < std::ssize(adapters); ++index) {
    const Adapter& adapter = adapters[index];
    const bool is_gguf = !adapter.architecture.empty();
    if (const std::string_view own = model.settings().family().gguf; is_gguf && adapter.architecture != own) {
      fail(ErrorKind::invalid_argument, "{} is an adapter for {}, but the model is {}", adapter.source,
           adapter.architecture, own);
    }
    const auto known = candidates(model, is_gguf);
    for (const auto& [module, update] : adapter.updates) {
      if (!known.contains(module)) {
        fail(ErrorKind::unsupported,
             "{} changes {}, which is no projection in a layer of this model; use the model that it was trained on, "
             "or merge it into that",
             adapter.source, module);
      }
      const Candidate& found = known.at(module);
      const bool transposed = model.is_rewritten(Change::transposed, found.name);
      const int64_t outputs = transposed ? found.matrix.cols : found.matrix.rows;
      const int64_t inputs = transposed ? found.matrix.rows : found.matrix.cols;
      if (outputs != update.outputs || inputs != update.inputs) {
        fail(ErrorKind::invalid_argument, "{} was trained on another model: its {} is {} x {}, and this one's {} x {}",
             adapter.source, module, update.outputs, update.inputs, outputs, inputs);
      }
      const auto same = std::ranges::find_if(tensors, [&](const AdaptedTensor& tensor) {
        return tensor.matrix.streams == found.matrix.streams && tensor.matrix.rows == found.matrix.rows;
      });
      AdaptedTensor& tensor = same != tensors.end() ? *same : tensors.emplace_back(AdaptedTensor{module, found.matrix});
      tensor.updates[index] = reordered(update, model, found.name, is_gguf ? kGguf : kHf);
    }
  }
  return tensors;
}

}  // namespace bitmill
