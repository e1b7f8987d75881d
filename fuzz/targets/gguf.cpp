// The GGUF reader: one file or its shards, every value of the metadata, and every tensor. Also those of
// importance matrices and adapters.
#include "fuzz/harness/folder.h"
#include "fuzz/targets/tensors.h"
#include "io/adapter.h"
#include "io/imatrix.h"

namespace bitmill::fuzz {

void test_input(std::string_view input) {
  const Folder folder(input);
  attempt([&] { read_imatrix(folder.model()); });
  attempt([&] { read_adapter(folder.model()); });
  const Checkpoint checkpoint(folder.model());
  const GgufMetadata& metadata = checkpoint.metadata();
  for (const auto& [key, value] : metadata.entries()) {
    attempt([&] {
      if (value.type == GgufType::string) {
        std::string copy;
        for (const std::string_view text : metadata.strings(key)) copy = text;
        if (!value.is_array) expect(metadata.string(key) == copy, "a string reads as an array of one");
      } else {
        expect(std::ssize(metadata.reals(key)) == value.count, "an array reads whole");
        const bool is_real = value.type == GgufType::f32 || value.type == GgufType::f64;
        if (!value.is_array)
          expect(is_real ? metadata.real(key).has_value() : metadata.boolean(key).has_value(), "a number is found");
      }
    });
  }
  read_tensors(checkpoint);
}

}  // namespace bitmill::fuzz
