// The table of a DFlash draft, which is no model of its own: dflash_head.cpp reads it.
#include "base/error.h"
#include "models/builder.h"

namespace bitmill {
namespace {

void describe_dflash(Builder& model) {
  fail(ErrorKind::unsupported, "{} is a DFlash draft with an embedding of its own, which is not supported",
       model.checkpoint().path().string());
}

}  // namespace

std::vector<Family> dflash_families() {
  Family family{"dflash", "qwen3", describe_dflash};
  family.settings = {{"block_size", "{dflash_config.,}block_size", 16},
                     {"target_layers", "dflash_config.target_layer_ids"},
                     {"", "num_target_layers"},
                     {"/tokenizer.ggml.mask_token_id", "dflash_config.mask_token_id"},
                     {"/tokenizer.ggml.tokens", ""},
                     {"embedding_scale", "{dflash_config.,}input_embedding_scale"},
                     {"attention.causal", "{is_causal,dflash_config.causal}"},
                     {"attention.sliding_window", "{dflash_config.swa_window_size,sliding_window}"},
                     {"attention.sliding_window_pattern", "dflash_config.use_swa"},
                     {"attention.value_scale", "dflash_config.attention_value_scale", {}, 0, "1"},
                     {"", "rope_is_neox_style", {}, 0, "true"}};
  family.tensors = {{"fc", "fc"}, {"enc.output_norm", "hidden_norm"}};
  family.to_gguf = false;
  family.hf_marker = "dflash_config";
  return {family};
}

}  // namespace bitmill
