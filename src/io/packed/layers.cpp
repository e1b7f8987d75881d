#include "io/packed/layers.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/error.h"
#include "io/packed/stacks.h"

namespace bitmill::packed {
namespace {

// Activations get their scales as they are computed, and the cache never has the checkpoint's types.
constexpr std::array kUnusedArrays = {
    "input_scale", "input_zero_point", "input_global_scale", "output_scale", "activation_scale", "q_scale", "k_scale",
    "v_scale",     "kv_scale",         "q_zero_point",       "k_zero_point", "v_zero_point",     "k_bias",  "v_bias"};

constexpr std::array kCodeArrays = {"weight", "weight_packed", "qweight"};

using ByName = std::map<std::string_view, const StoredTensor*>;

std::string_view last_name(std::string_view name) { return name.substr(name.rfind('.') + 1); }

/// A stack of experts is a bare parameter, such as `gate_up_proj`, whose name takes the place of "weight" in its
/// arrays'.
bool is_bare_stack(const StoredTensor& tensor) {
  return tensor.type == "F8_E4M3" && tensor.shape.size() == 3 && tensor.name.ends_with("_proj");
}

bool is_unused(std::string_view name) {
  if (const size_t stack = name.rfind("_proj_"); stack != std::string_view::npos) name.remove_prefix(stack + 6);
  return std::ranges::count(kUnusedArrays, last_name(name)) > 0;
}

bool is_all_zeros(const StoredTensor& array) {
  return std::all_of(array.matrix.streams[0], array.matrix.streams[0] + array.bytes,
                     [](std::byte b) { return b == std::byte{0}; });
}

bool holds_codes(const StoredTensor& tensor, const Arrays& arrays, const Scheme& scheme) {
  const std::string_view name = last_name(tensor.name);
  if (name == "qweight" || name == "weight_packed" || is_bare_stack(tensor)) return true;
  if (name != "weight") return false;
  const bool is_bytes = tensor.type == "U8" || tensor.type == "I8";
  return tensor.type == "F8_E4M3" || (is_bytes && (scheme.is_declared || arrays("weight_scale") != nullptr));
}

/// Such as a `pre_quant_scale`, without which the layer would be wrong. A bias is for the family to read.
void refuse_unread_arrays(const ByName& by_name, std::string_view prefix, const std::set<const StoredTensor*>& read) {
  for (auto at = by_name.lower_bound(prefix); at != by_name.end() && at->first.starts_with(prefix);) {
    const std::string_view name = at->first.substr(prefix.size());
    if (const size_t dot = name.find('.'); dot != std::string_view::npos) {
      at = by_name.lower_bound(fmt::format("{}{}/", prefix, name.substr(0, dot)));  // past that module
    } else if (read.contains(at->second) || is_unused(name) || name.ends_with("bias")) {
      ++at;
    } else {
      fail(ErrorKind::unsupported, "is quantized with a {}, which is not supported", name);
    }
  }
}

}  // namespace

void Layers::join(std::vector<StoredTensor>& tensors, std::vector<StoredTensor>& parts, const Json& config) {
  const Scheme scheme = read_scheme(config);
  split_stacks(tensors, parts);
  ByName by_name;
  for (const StoredTensor& tensor : tensors) by_name[tensor.name] = &tensor;

  std::map<const StoredTensor*, StoredTensor> joined;
  std::map<const StoredTensor*, Layer> deferred;
  std::set<const StoredTensor*> used;
  for (const StoredTensor& codes : tensors) {
    const std::string prefix = codes.name.substr(0, codes.name.size() - last_name(codes.name).size());
    std::set<const StoredTensor*> asked;
    const Arrays arrays = [&](std::string_view name) {
      const bool renamed = is_bare_stack(codes) && name.starts_with("weight");
      const auto found = by_name.find(renamed ? codes.name + std::string(name.substr(6)) : prefix + std::string(name));
      return found == by_name.end() ? nullptr : *asked.insert(found->second).first;
    };
    if (!holds_codes(codes, arrays, scheme)) continue;
    StoredTensor& tensor = joined[&codes] = codes;
    if (!is_bare_stack(codes)) tensor.name = prefix + "weight";
    tensor.matrix.format = nullptr;
    tensor.refusal = scheme.refusal;
    if (!scheme.refusal.empty()) continue;
    try {
      if (std::ranges::count_if(kCodeArrays, [&](const char* name) { return arrays(name) != nullptr; }) > 1) {
        fail(ErrorKind::bad_file, "is quantized, but has more than one array of codes");
      }
      Layer layer = describe_layer(arrays, scheme);
      if (!is_bare_stack(codes)) refuse_unread_arrays(by_name, prefix, asked);
      layer.name = tensor.name;
      tensor = {layer.name,
                {layer.matrix.rows, layer.matrix.cols},
                layer.matrix.format->name,
                layer.matrix.bytes(),
                layer.matrix};
      if (codes.shape.size() == 3) tensor.shape = codes.shape;
      // AutoGPTQ gives every layer a bias, also where the model has none.
      const StoredTensor* bias = layer.codes == Codes::gptq ? arrays("bias") : nullptr;
      if (bias != nullptr && !is_all_zeros(*bias)) asked.erase(bias);
      used.merge(asked);
      if (layer.codes != Codes::ready) deferred[&codes] = std::move(layer);
    } catch (const Error& error) {
      tensor.refusal = error.what();
    }
  }
  if (joined.empty() && !scheme.is_declared) return;

  std::vector<StoredTensor> kept;
  std::vector<size_t> owners;
  for (StoredTensor& tensor : tensors) {
    if (deferred.contains(&tensor)) {
      layers_.push_back(std::move(deferred[&tensor]));
      owners.push_back(kept.size());
    }
    if (joined.contains(&tensor)) {
      kept.push_back(std::move(joined[&tensor]));
    } else {
      const bool is_part = used.contains(&tensor) || is_unused(tensor.name);
      (is_part ? parts : kept).push_back(std::move(tensor));
    }
  }
  tensors = std::move(kept);
  reserve_addresses(tensors, owners);
}

void Layers::reserve_addresses(std::vector<StoredTensor>& tensors, const std::vector<size_t>& owners) {
  size_t bytes = 0;
  for (const Layer& layer : layers_) bytes += layer.matrix.rows * layer.matrix.row_bytes(1);
  if (bytes == 0) return;
  void* const start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail(ErrorKind::out_of_memory, "cannot reserve {} bytes of addresses for scales", bytes);
  addresses_ = {static_cast<std::byte*>(start), [bytes](std::byte* reserved) { munmap(reserved, bytes); }};
  const std::byte* next = addresses_.get();
  for (size_t i = 0; i < layers_.size(); ++i) {
    Matrix& matrix = layers_[i].matrix;
    matrix.streams[1] = next;
    matrix.streams[2] = matrix.format->min ? next : nullptr;
    next += matrix.rows * matrix.row_bytes(1);
    tensors[owners[i]].matrix = matrix;
  }
}

OwnedMatrix Layers::unpack(const Matrix& matrix, int threads) const {
  const auto address_of = [](const Matrix& of) { return reinterpret_cast<uintptr_t>(of.streams[1]); };
  const auto after = std::ranges::upper_bound(layers_, address_of(matrix), {},
                                              [&](const Layer& layer) { return address_of(layer.matrix); });
  if (after == layers_.begin()) return {matrix};
  const Layer& layer = *std::prev(after);
  const uintptr_t first = (address_of(matrix) - address_of(layer.matrix)) / layer.matrix.row_bytes(1);
  if (first >= static_cast<uintptr_t>(layer.matrix.rows)) return {matrix};
  return unpack_rows(layer, static_cast<int64_t>(first), matrix.rows, threads);
}

}  // namespace bitmill::packed
