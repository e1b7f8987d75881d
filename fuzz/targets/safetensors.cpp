// The safetensors reader: a file, shards with their index, and MLX's layers with their config.
#include "fuzz/harness/folder.h"
#include "fuzz/targets/tensors.h"

namespace bitmill::fuzz {

void test_input(std::string_view input) {
  const Folder folder(input);
  const Checkpoint checkpoint(folder.model());
  read_tensors(checkpoint);
  if (input.size() % 8 == 0) (void)checkpoint.tensor("w.weight");  // the error for an absent one reads the config
}

}  // namespace bitmill::fuzz
