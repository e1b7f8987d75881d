// What the program does not show of a network: its other outputs, the devices of its weights, and the families' tables.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>

#include "backends/ref/ref_device.h"
#include "base/error.h"
#include "engine/encoder.h"
#include "engine/random_llama.h"
#include "io/temporary_folder.h"
#include "models/family.h"

namespace bitmill {
namespace {

/// The output for one sequence, pooled.
std::vector<float> run(const Checkpoint& checkpoint, Network network) {
  const auto device = make_ref_device();
  network.weights.load(checkpoint, *device, {.threads = 1});
  const std::vector<EncoderInput> texts{{{3, 1, 4, 1, 5}}};
  return Encoder(*device, network, 8, KvType::f16, false).embed(texts)[0];
}

std::vector<float> times(const Checkpoint& checkpoint, const std::string& layer, const std::vector<float>& x) {
  const std::vector<float> matrix = checkpoint.tensor(layer + ".weight").to_floats();
  std::vector<float> y(matrix.size() / x.size());
  if (checkpoint.contains(layer + ".bias")) y = checkpoint.tensor(layer + ".bias").to_floats();
  for (size_t i = 0; i < matrix.size(); ++i) y[i / x.size()] += matrix[i] * x[i % x.size()];
  return y;
}

void expect_near(const std::vector<float>& actual, const std::vector<float>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-4) << i;
}

TEST(Network, HiddenRowsAreWhatTheHeadGets) {
  const RandomLlama files;
  const Checkpoint checkpoint(files.folder());
  Network hidden = describe_network(checkpoint);
  hidden.output = Output::hidden;
  expect_near(times(checkpoint, "lm_head", run(checkpoint, std::move(hidden))),
              run(checkpoint, describe_network(checkpoint)));
}

TEST(Network, EachWeightGoesWhereItIsPlaced) {
  const RandomLlama files;
  const Checkpoint checkpoint(files.folder());
  const auto first = make_ref_device();
  const auto second = make_ref_device();
  Network network = describe_network(checkpoint);
  std::map<int64_t, int64_t> bytes_of_layer;
  const auto prepare = [&](WeightId, const WeightInfo& weight, const WeightSource& source) {
    bytes_of_layer[weight.layer] += weight.bytes;
    return (weight.role == "output" ? second : first)->prepare(source);
  };
  network.weights.load(checkpoint, *first, {.threads = 1, .prepare = prepare});
  EXPECT_EQ(&network.weights[network.embedding].weights->device(), first.get());
  EXPECT_EQ(&network.weights[network.head].weights->device(), second.get());
  constexpr int64_t kRow = RandomLlama::kHidden * sizeof(float);
  constexpr int64_t kLayer = 7 * RandomLlama::kHidden * kRow;
  EXPECT_EQ(bytes_of_layer,
            (std::map<int64_t, int64_t>{{-1, 2 * RandomLlama::kVocab * kRow}, {0, kLayer}, {1, kLayer}}));
}

class Bert : public TemporaryFolder {
 protected:
  /// The encoder's weights are the same with a classifier and without.
  Checkpoint make(bool with_classifier) {
    std::mt19937 random(1);
    std::string header;
    std::vector<float> values;
    const auto add = [&](const std::string& name, size_t rows, size_t cols) {
      header += fmt::format(R"({}"{}": {{"dtype": "F32", "shape": [{}, {}], "data_offsets": [{}, {}]}})",
                            header.empty() ? "{" : ",", name, rows, cols, 4 * values.size(),
                            4 * (values.size() + rows * cols));
      for (size_t i = 0; i < rows * cols; ++i) values.push_back(std::normal_distribution<float>(0, 0.5F)(random));
    };
    const auto add_layers = [&](Names names, size_t rows) {
      for (const std::string& name : expand(names)) {
        add(name + ".weight", rows, 16);
        add(name + ".bias", 1, rows == 1 ? 16 : rows);
      }
    };
    for (const std::string& name : expand("bert.embeddings.{word,position,token_type}_embeddings.weight"))
      add(name, 8, 16);
    add_layers("bert.{embeddings,encoder.layer.0.output,encoder.layer.0.attention.output}.LayerNorm", 1);
    add_layers("bert.encoder.layer.0.attention.self.{query,key,value}", 16);
    add_layers(
        "bert.{encoder.layer.0.attention.output,encoder.layer.0.intermediate,encoder.layer.0.output,pooler}.dense", 16);
    if (with_classifier) add_layers("classifier", 3);
    header += "}";
    const uint64_t length = header.size();
    write(R"({"model_type": "bert", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1,
              "num_hidden_layers": 1, "max_position_embeddings": 8})",
          "config.json");
    return Checkpoint(write(std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
                                std::string(reinterpret_cast<const char*>(values.data()), 4 * values.size()),
                            with_classifier ? "classifier.safetensors" : "encoder.safetensors"));
  }
};

TEST_F(Bert, ScoresComeFromThePoolerAndTheClassifier) {
  const Checkpoint encoder = make(false);
  const Checkpoint classifier = make(true);
  Network first_row = describe_network(encoder);
  first_row.pooling->kind = Pooling::Kind::first_token;
  std::vector<float> pooled = times(classifier, "bert.pooler.dense", run(encoder, std::move(first_row)));
  for (float& value : pooled) value = std::tanh(value);
  expect_near(run(classifier, describe_network(classifier)), times(classifier, "classifier", pooled));
  EXPECT_THROW(describe_network(classifier).require(Output::embedding), Error);
}

TEST(Families, BracesHoldAlternatives) {
  EXPECT_EQ(expand("{a,b}.x{_1,}"), (std::vector<std::string>{"a.x_1", "a.x", "b.x_1", "b.x"}));
  EXPECT_TRUE(expand("").empty());
}

// A misspelt name in these lists would silently match nothing.
TEST(Families, TablesNameOnlyTheirOwnRows) {
  std::set<std::string> types;
  for (const Family& family : all_families()) {
    for (const std::string& type : expand(family.model_types))
      EXPECT_TRUE(types.insert(type + std::string(family.hf_marker)).second) << type;
    for (const Rewrite& rewrite : family.rewrites) {
      for (const std::string& name : expand(rewrite.tensors)) {
        EXPECT_FALSE(family.hf_names(name + ".weight").empty() && family.hf_names(name + ".bias").empty()) << name;
      }
    }
    for (const std::string& name : expand(family.mlx.ignores)) {
      EXPECT_TRUE(name == "rope_scaling" || std::ranges::count(family.settings, name, &Setting::name) == 1) << name;
    }
  }
}

}  // namespace
}  // namespace bitmill
