// A model family: a table that says what each kind of checkpoint calls its settings and tensors and how it rewrites
// them, and a function that builds the network from blocks. Loading, writing and the check before a download all go by
// this table.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace bitmill {

class Builder;
class Checkpoint;

/// A kind of checkpoint. kHf is a folder as transformers saves it, and kMlx one that MLX has converted.
enum Flavor : unsigned { kGguf = 1, kHf = 2, kMlx = 4 };

/// Names with alternatives in braces, as in a shell: "{gate,up}_proj". The first is the one that is written.
using Names = std::string_view;
std::vector<std::string> expand(Names names);
bool is_among(std::string_view name, Names names);

using SettingValue = std::variant<std::monostate, bool, int64_t, double, std::string, std::vector<bool>,
                                  std::vector<int32_t>, std::vector<double>, std::vector<std::string>>;

enum SettingFlag : unsigned {
  kByLayer = 1,      // GGUF may hold a value for each layer
  kFixedInGguf = 2,  // llama.cpp reads no such key, so only a model that has the fallback can be written
  kAmongRope = 4,    // transformers 5 has moved it into `rope_parameters`
};

/// Code asks for a setting by its GGUF key or, if it has none, by its key in config.json.
struct Setting {
  std::string_view gguf;  // after "ARCHITECTURE.", unless it starts with "/"
  Names hf;               // dots lead into objects; "rope_scaling." stands for `rope_parameters` too
  SettingValue fallback;
  unsigned flags = 0;
  Names choices;  // if there are any, a model with another value is refused

  [[nodiscard]] std::string_view name() const { return gguf.empty() ? hf : gguf; }
};

constexpr Names kActivations = "{silu,swish,gelu,gelu_new,gelu_pytorch_tanh}";

/// Code asks for a tensor by its GGUF name. Both names leave out a ".weight" or ".bias" that they share, the layer, and
/// what a folder puts before the whole model, unless they start with "/". A "#" stands for an expert's number.
struct TensorName {
  std::string_view gguf;
  Names hf;
};

/// How a file's tensor differs from what the model computes with.
enum class Change {
  less_one,        // each value is 1 less
  log_of_negated,  // each value v is log(-v)
  transposed,      // [inputs, outputs]
  trailing_axis,   // it has a last axis of size 1
  paired_rows,     // in each head, the two rows that RoPE turns together are neighbours
  dealt_rows,      // value heads that share a key head lie apart, as if dealt out in turn
  dealt_columns,
  alternating_rows,  // of a fused pair of matrices, as gate and up in turn
};

struct Rewrite {
  unsigned files;  // of `Flavor`
  Change change;
  Names tensors;
};

/// What mlx-lm wants of a folder.
struct MlxLm {
  std::string_view model_type;  // empty if no such folder can be written
  std::string_view python_class;
  Names ignores = "activation";  // settings that it does not apply; "rope_scaling" stands for that whole section
  bool from_gguf = true;
  bool reads_rope_parameters = false;
  bool overflows_f16 = false;
  std::string_view root = "model.";
};

/// Whether GGUF files keep a scaling of RoPE as a tensor of divisors.
enum class RopeTensor { never, if_no_key_fits, always };

struct Family {
  std::string_view gguf;  // general.architecture
  Names model_types;
  void (*describe)(Builder& model) = nullptr;
  /// A family lists the rows that it adds to Llama's table (family.cpp) or has differently.
  std::vector<Setting> settings;
  std::vector<TensorName> tensors;
  std::vector<Rewrite> rewrites;
  MlxLm mlx;
  bool (*converted_by_mlx)(const Checkpoint&) = nullptr;  // needed where the rewrites of the two folders differ
  std::string_view gguf_marker;  // where families share an architecture, a count that only this one has
  Names wrapper;                 // multimodal model_types whose `text_config` says which family it holds
  RopeTensor rope_tensor = RopeTensor::never;
  bool to_gguf = true;
  void (*describe_head)(Builder& model) = nullptr;  // adds the blocks of a draft head's layer
  std::string_view hf_marker;  // where families share a model_type, a flag that only this one has set

  /// The same with Llama's rows filled in.
  [[nodiscard]] Family completed() const;
  [[nodiscard]] const Setting& setting(std::string_view name) const;
  [[nodiscard]] std::string gguf_key(const Setting& row) const;
  /// What folders may call a tensor whose GGUF name has its ".weight" or ".bias". Empty if they have no such tensor.
  [[nodiscard]] std::vector<std::string> hf_names(std::string_view name) const;
  [[nodiscard]] bool rewrites_in(Flavor file, Change change, std::string_view tensor) const;
};

/// Completed. Where several have one GGUF architecture, the first that fits reads the file.
const std::vector<Family>& all_families();

}  // namespace bitmill
