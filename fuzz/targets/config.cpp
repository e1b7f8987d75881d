// The settings of every family, from config.json and from GGUF, as far as a network or a draft head that is ready to
// load.
#include <algorithm>
#include <array>

#include "fuzz/harness/folder.h"
#include "fuzz/harness/target.h"
#include "models/builder.h"
#include "models/mtp_head.h"

namespace bitmill::fuzz {
namespace {

/// As much of a model as the reader of a head looks at, with the sizes of the seeds and the head's number of layers.
Network model_for_head(const Checkpoint& head) {
  constexpr int64_t kVocab = 288;
  constexpr int64_t kHidden = 128;
  static const std::array<std::byte, 2 * kVocab * kHidden> zeros{};
  const Format* f16 = find_format("F16");
  Network model{.vocab = kVocab, .hidden = kHidden};
  model.blocks.resize(2 * std::min<int64_t>(Builder(head, {}, Builder::Reads::sizes).layers(), 64));
  model.head = model.weights.add("output", -1, {.parts = {{{f16, kVocab, kHidden, {zeros.data()}}, f16}}});
  return model;
}

void test_head(const Checkpoint& checkpoint, const Network& model) {
  const std::shared_ptr<DraftHead> head = read_draft_head(checkpoint, model, checkpoint, {});
  expect(!head->layer.caches.empty() && head->layer.weights.bytes() > 0, "a head has a cache and weights");
  expect(head->common_tokens > 0 && head->common_tokens <= model.vocab, "a head guesses the model's tokens");
  expect(head->block != 1 && head->mask_token >= 0 && head->mask_token < model.vocab, "a block has room for masks");
  for (const size_t tap : head->taps) expect(tap < model.blocks.size(), "a head reads the model's blocks");
}

}  // namespace

void test_input(std::string_view input) {
  const Folder folder(input, /*add_weights=*/true);
  const Checkpoint checkpoint(folder.model());
  if (is_draft_head(checkpoint)) return test_head(checkpoint, model_for_head(checkpoint));
  const Network network = describe_network(checkpoint, {parse_quantization(input.size() % 4 == 0 ? "Q4_K_M" : "")});
  expect(network.vocab > 0 && network.hidden > 0 && network.context > 0, "a network has sizes");
  expect(network.weights.bytes() > 0 && network.window() >= 0, "a network has weights");
  for (const CacheShape& cache : network.caches) expect(cache.heads > 0 && cache.head_dim > 0, "a cache has sizes");
  if (has_mtp_head(checkpoint)) test_head(checkpoint, network);
}

}  // namespace bitmill::fuzz
