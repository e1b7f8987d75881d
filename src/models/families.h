// The model families. Each has one file in families/ and its rows in registry.cpp.
#pragma once

#include "models/blocks.h"

namespace bitmill {

void describe_bert(Builder& model);
void describe_gemma3(Builder& model);
void describe_gemma4(Builder& model);
void describe_gpt2(Builder& model);
void describe_llama(Builder& model);
void describe_mixtral(Builder& model);
void describe_qwen2(Builder& model);
void describe_qwen3(Builder& model);
void describe_qwen3_moe(Builder& model);
void describe_qwen3_next(Builder& model);
void describe_qwen3_5(Builder& model);
void describe_qwen3_5_moe(Builder& model);

}  // namespace bitmill
