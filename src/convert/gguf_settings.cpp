// A model's hyperparameters as GGUF keys. Much of a config has no key, since a GGUF architecture fixes it: a model that
// departs from those fixed choices is refused.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "convert/outputs.h"

namespace bitmill::convert {
namespace {

bool nearly(double a, double b) { return std::abs(a - b) <= 1e-5 * std::abs(b); }

class SettingsWriter {
 public:
  SettingsWriter(const Source& source, GgufKeys& keys)
      : source_(source), settings_(source.settings), keys_(keys), kind_(source.family.kind) {}

  void write(std::vector<PlannedTensor>& tensors) {
    if (source_.inventory.attentions.empty()) source_.refuse("it has no attention layer");
    if (const auto activation = source_.unusual_activation()) source_.refuse("there is no key for " + *activation);
    count("block_count", source_.inventory.layers);
    count("context_length", context());
    count("embedding_length", source_.network.hidden);
    count("vocab_size", source_.network.vocab);
    write_mlp();
    write_attention();
    if (kind_ == Kind::gpt2 || kind_ == Kind::bert) {
      real("attention.layer_norm_epsilon", source_.layer_norm_eps());
    } else {
      real("attention.layer_norm_rms_epsilon", source_.network.head_norm.eps);
      write_rotary(tensors);
    }
    if (is_gemma()) write_gemma();
    if (kind_ == Kind::qwen_hybrid) write_delta_net();
    if (kind_ == Kind::bert) write_encoder();
  }

 private:
  [[nodiscard]] bool is_gemma() const { return kind_ == Kind::gemma3 || kind_ == Kind::gemma4; }
  [[nodiscard]] std::string key(std::string_view name) const { return fmt::format("{}.{}", source_.family.gguf, name); }
  void count(std::string_view name, int64_t value) { keys_.set(key(name), static_cast<uint32_t>(value)); }
  void real(std::string_view name, double value) { keys_.set(key(name), static_cast<float>(value)); }

  void by_layer(std::string_view name, const std::vector<int64_t>& values) {
    if (std::ranges::count(values, values[0]) == std::ssize(values)) return count(name, values[0]);
    keys_.set(key(name), std::vector<int32_t>(values.begin(), values.end()));
  }

  /// Only Gemma's architectures have a window. Within it, a model with one computes the same as a model without.
  [[nodiscard]] int64_t context() const {
    const int64_t window = source_.network.window();
    if (is_gemma() || window == 0 || window >= source_.network.context) return source_.network.context;
    source_.job.note(
        fmt::format("GGUF's {} has no sliding window, so the context is cut from {} to the window's {} tokens",
                    source_.family.gguf, source_.network.context, window));
    return window;
  }

  void write_mlp() {
    if (source_.experts() == 0 || kind_ == Kind::gemma4) {
      by_layer("feed_forward_length", source_.mlp_widths());
    } else if (source_.has("ffn_up.weight")) {
      source_.refuse("some of its layers have experts and some have none (mlp_only_layers, decoder_sparse_step)");
    } else {
      count("feed_forward_length", settings_.count({"", "intermediate_size"}, source_.expert_width()));
    }
    if (source_.experts() == 0) return;
    if (kind_ == Kind::qwen && !settings_.boolean({"", "norm_topk_prob"}).value_or(false)) {
      source_.refuse("there is no key to turn norm_topk_prob off");
    }
    count("expert_count", source_.experts());
    count("expert_used_count", source_.experts_used());
    if (kind_ != Kind::llama) count("expert_feed_forward_length", source_.expert_width());
    if (const int64_t shared = source_.length_of("ffn_up_shexp.weight"))
      count("expert_shared_feed_forward_length", shared);
  }

  void write_attention() {
    std::vector<int64_t> queries, kv;
    for (const Inventory::Attention& layer : source_.inventory.attentions) {
      queries.push_back(layer.queries);
      kv.push_back(layer.kv);
      // Gemma 3's largest model is known by its layers.
      const bool by_hidden = kind_ == Kind::gemma3 && source_.inventory.layers == 62;
      const int64_t scalar = kind_ == Kind::gemma4 ? 1 : by_hidden ? source_.network.hidden / layer.queries : layer.dim;
      if (layer.scale && !nearly(*layer.scale, 1 / std::sqrt(scalar))) {
        source_.refuse(fmt::format("there is no key for an attention scale other than 1/sqrt({})", scalar));
      }
      if (const auto& like = *source_.attention(layer.window > 0);
          layer.dim != like.dim || layer.window != like.window) {
        source_.refuse("its layers differ in the size of their heads or windows");
      }
    }
    by_layer("attention.head_count", queries);
    by_layer("attention.head_count_kv", kv);
    const int64_t dim = source_.attention(source_.attention(false) == nullptr)->dim;
    for (const char* name : {"attention.key_length", "attention.value_length"}) count(name, dim);
  }

  void write_rotary(std::vector<PlannedTensor>& tensors) {
    if (settings_.boolean({"", "rope_traditional"}).value_or(false))
      source_.refuse("there is no key for rope_traditional");
    const auto is_plain = [](const Inventory::Rotary& rotary) {
      return rotary.magnitude == 1 && std::ranges::all_of(divisors_of(rotary), [](float d) { return nearly(d, 1); });
    };
    if (const Inventory::Rotary* sliding = source_.rotary(true)) {
      if (!is_plain(*sliding)) source_.refuse("there is no key for the RoPE scaling of its sliding layers");
      real("rope.freq_base_swa", sliding->base);
      count("rope.dimension_count_swa", 2 * std::ssize(sliding->frequencies));
    }
    const Inventory::Rotary* rotary = source_.rotary(false);
    if (rotary == nullptr) return;
    real("rope.freq_base", rotary->base);
    count("rope.dimension_count", 2 * std::ssize(rotary->frequencies));
    // Gemma 4 always has the tensor.
    if (kind_ != Kind::gemma4 && is_plain(*rotary)) return;
    if (kind_ != Kind::gemma4 && (rotary->kind == "linear" || rotary->kind == "yarn")) return write_scaling(*rotary);
    if ((kind_ != Kind::llama && kind_ != Kind::gemma4) || rotary->magnitude != 1) {
      source_.refuse(
          fmt::format("{} has no place for RoPE scaling of the kind '{}'", source_.family.gguf, rotary->kind));
    }
    const auto divisors = std::make_shared<const std::vector<float>>(divisors_of(*rotary));
    const Matrix row{
        find_format("F32"), 1, std::ssize(*divisors), {reinterpret_cast<const std::byte*>(divisors->data())}};
    tensors.push_back(
        {.name = "rope_freqs.weight", .shape = {row.cols}, .format = row.format, .parts = {row}, .values = divisors});
  }

  void write_scaling(const Inventory::Rotary& rotary) {
    const auto name = [&](const char* setting) { return Name{"", rotary.section + setting}; };
    const double factor = *settings_.real(name("factor"));
    keys_.set(key("rope.scaling.type"), rotary.kind);
    real("rope.scaling.factor", factor);
    if (rotary.kind != "yarn") return;
    if (settings_.real(name("beta_fast")).value_or(32) != 32 || settings_.real(name("beta_slow")).value_or(1) != 1 ||
        !settings_.boolean(name("truncate")).value_or(true)) {
      source_.refuse("llama.cpp would ignore its YaRN settings beta_fast, beta_slow and truncate");
    }
    const int64_t trained = settings_.count({"", "max_position_embeddings"}, source_.network.context);
    count("rope.scaling.original_context_length", settings_.count(name("original_max_position_embeddings"), trained));
    const double usual = 1 + 0.1 * std::log(std::max(factor, 1.0));
    if (!nearly(rotary.magnitude, usual)) real("rope.scaling.attn_factor", rotary.magnitude / usual);
  }

  void write_gemma() {
    if (source_.network.logit_cap > 0) real("final_logit_softcapping", source_.network.logit_cap);
    const Inventory::Attention* sliding = source_.attention(true);
    if (sliding == nullptr && kind_ == Kind::gemma3) return;
    if (sliding == nullptr) source_.refuse("it has no sliding layer");
    count("attention.sliding_window", sliding->window);
    if (const auto period = source_.global_period(); period && kind_ == Kind::gemma3) {
      count("attention.sliding_window_pattern", *period);
    } else {
      keys_.set(key("attention.sliding_window_pattern"), source_.local_layers());
    }
    if (kind_ == Kind::gemma3) return;
    for (const char* name : {"attention.key_length_swa", "attention.value_length_swa"}) count(name, sliding->dim);
    count("attention.shared_kv_layers", source_.inventory.layers - std::ssize(source_.network.caches));
    count("embedding_length_per_layer_input", source_.length_of("per_layer_proj_norm.weight"));
  }

  void write_delta_net() {
    const int64_t heads = source_.length_of("ssm_a");
    const int64_t dim = source_.length_of("ssm_norm.weight");
    if (settings_.count({"", "linear_key_head_dim"}, 128) != dim) {
      source_.refuse("its linear_key_head_dim and linear_value_head_dim differ");
    }
    count("ssm.conv_kernel", settings_.count({"", "linear_conv_kernel_dim"}, 4));
    count("ssm.state_size", dim);
    count("ssm.group_count", settings_.count({"", "linear_num_key_heads"}, 16));
    count("ssm.time_step_rank", heads);
    count("ssm.inner_size", heads * dim);
    if (const auto period = source_.global_period()) {
      count("full_attention_interval", *period);
    } else {
      keys_.set(key("attention.recurrent_layers"), source_.local_layers());
    }
    // How pairs are shared out among time, height and width. `of_layer` serves to index the list.
    std::vector<int32_t> sections{11, 11, 10, 0};
    const Name listed{"", source_.rotary(false)->section + "mrope_section"};
    for (int i = 0; i < 3; ++i)
      sections[i] = static_cast<int32_t>(settings_.of_layer(i).count_or_zero(listed, sections[i]));
    keys_.set(key("rope.dimension_sections"), sections);
  }

  void write_encoder() {
    keys_.set(key("attention.causal"), false);
    count("pooling_type", source_.network.pooling->kind == Pooling::Kind::mean ? 1 : 2);
    keys_.set("tokenizer.ggml.token_type_count", static_cast<uint32_t>(source_.length_of("token_types.weight")));
    if (!source_.network.pooling->normalize) source_.job.note("embeddings from a GGUF file are always of unit length");
  }

  const Source& source_;
  const Settings& settings_;
  GgufKeys& keys_;
  Kind kind_;
};

}  // namespace

void add_settings(const Source& source, GgufKeys& keys, std::vector<PlannedTensor>& tensors) {
  SettingsWriter(source, keys).write(tensors);
}

}  // namespace bitmill::convert
