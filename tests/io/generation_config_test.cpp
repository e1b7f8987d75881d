// A checkpoint's generation settings, and their way through GGUF.
#include "io/generation_config.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "io/checkpoint.h"
#include "io/temporary_folder.h"

namespace bitmill {
namespace {

using Ids = std::vector<int32_t>;

template <class T>
std::string bytes_of(const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    return bytes_of(uint64_t{value.size()}) + value;
  } else {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }
}

std::string typed(int32_t value) { return bytes_of(GgufType::i32) + bytes_of(value); }
std::string typed(float value) { return bytes_of(GgufType::f32) + bytes_of(value); }
std::string typed(const std::string& value) { return bytes_of(GgufType::string) + bytes_of(value); }
std::string typed(const Ids& ids) {
  std::string bytes = bytes_of(GgufType::array) + bytes_of(GgufType::i32) + bytes_of(uint64_t{ids.size()});
  for (const int32_t id : ids) bytes += bytes_of(id);
  return bytes;
}

class Generation : public TemporaryFolder {
 protected:
  Checkpoint folder_with(std::string_view settings, const char* name = "generation_config.json") {
    write("{}", "tokenizer.json");
    write(settings, name);
    return Checkpoint(folder_);
  }

  Checkpoint gguf_with(const std::vector<GenerationKey>& keys) {
    std::string file = "GGUF" + bytes_of(uint32_t{3}) + bytes_of(uint64_t{0}) + bytes_of(uint64_t{keys.size()});
    for (const auto& [key, value] : keys) file += bytes_of(key) + std::visit([](auto& v) { return typed(v); }, value);
    return Checkpoint(write(file));
  }
};

TEST_F(Generation, EverySettingIsReadAndSurvivesGguf) {
  const std::string settings = R"({"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.01,
      "repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": -0.5, "suppress_tokens": [4, 5],
      "begin_suppress_tokens": [6], "bad_words_ids": [[7, 8], [2]], "sequence_bias": [[[9, 10], -2.5], [[11], null]],
      "no_repeat_ngram_size": 3, "min_length": 12, "min_new_tokens": 4, "max_new_tokens": 99, "stop_strings": "END",
      "eos_token_id": [1, 2, 3, 13], "num_beams": 4, "typical_p": 1.0})";
  const Checkpoint folder = folder_with(settings);
  const Checkpoint gguf = gguf_with(generation_gguf_keys(folder));
  EXPECT_EQ(gguf.metadata().integers("tokenizer.ggml.suppress_tokens"), (std::vector<int64_t>{4, 5}));
  EXPECT_EQ(gguf.metadata().real("general.sampling.penalty_repeat"), 1.05F);
  for (const Checkpoint* checkpoint : {&folder, &gguf}) {
    EXPECT_EQ(generation_settings(*checkpoint).dump(), parse_json(settings, "it").dump());
    const GenerationConfig config = read_generation_config(*checkpoint);
    EXPECT_EQ(std::tie(config.do_sample, config.temperature, config.top_k, config.top_p, config.min_p),
              std::tuple(true, 0.6F, 20, 0.95F, 0.01F));
    EXPECT_EQ(std::tie(config.repetition_penalty, config.presence_penalty, config.frequency_penalty),
              std::tuple(1.05F, 1.5F, -0.5F));
    EXPECT_EQ(std::tie(config.no_repeat_ngram_size, config.min_length, config.min_new_tokens, config.max_new_tokens),
              std::tuple(3, 12, 4, 99));
    EXPECT_EQ(std::tie(config.suppress_tokens, config.begin_suppress_tokens, config.end_tokens),
              std::tuple(Ids{4, 5}, Ids{6}, Ids{1, 2, 3, 13}));
    EXPECT_EQ(config.bad_words_ids, (std::vector<Ids>{{7, 8}, {11}}));
    ASSERT_EQ(config.sequence_bias.size(), 1);
    EXPECT_EQ(std::tie(config.sequence_bias[0].tokens, config.sequence_bias[0].bias), std::tuple(Ids{9, 10}, -2.5F));
    EXPECT_EQ(config.stop_strings, std::vector<std::string>{"END"});
    ASSERT_EQ(config.unapplied.size(), 1);
    EXPECT_STREQ(config.unapplied[0].name, "num_beams");
  }
}

TEST_F(Generation, GreedyIsATemperatureOfZeroInGguf) {
  const Checkpoint gguf = gguf_with(generation_gguf_keys(folder_with(R"({"do_sample": false, "temperature": 0.7})")));
  EXPECT_EQ(gguf.metadata().real("general.sampling.temp"), 0);
  EXPECT_EQ(read_generation_config(gguf).do_sample, false);
}

TEST_F(Generation, WithoutItsFileTheModelsConfigCounts) {
  const GenerationConfig config =
      read_generation_config(folder_with(R"({"repetition_penalty": 1.5, "top_k": -1, "top_p": null})", "config.json"));
  EXPECT_EQ(std::tie(config.repetition_penalty, config.top_k), std::tuple(1.5F, 0));
  EXPECT_FALSE(config.top_p || config.do_sample);
}

TEST_F(Generation, AValueOfTheWrongTypeIsNamed) {
  for (const std::string name : {"temperature", "suppress_tokens", "bad_words_ids", "sequence_bias", "do_sample"}) {
    try {
      read_generation_config(folder_with("{\"" + name + R"(": "warm"})"));
      ADD_FAILURE() << name;
    } catch (const Error& error) {
      EXPECT_NE(std::string_view(error.what()).find(name), std::string_view::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace bitmill
