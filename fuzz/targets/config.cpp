// The settings of every family, from config.json and from GGUF, as far as a network that is ready to load.
#include "fuzz/harness/folder.h"
#include "fuzz/harness/target.h"
#include "models/network.h"

namespace bitmill::fuzz {

void test_input(std::string_view input) {
  const Folder folder(input, /*add_weights=*/true);
  const Checkpoint checkpoint(folder.model());
  const Network network = describe_network(checkpoint, {parse_quantization(input.size() % 4 == 0 ? "Q4_K_M" : "")});
  expect(network.vocab > 0 && network.hidden > 0 && network.context > 0, "a network has sizes");
  expect(network.weights.bytes() > 0 && network.window() >= 0, "a network has weights");
  for (const CacheShape& cache : network.caches) expect(cache.heads > 0 && cache.head_dim > 0, "a cache has sizes");
}

}  // namespace bitmill::fuzz
