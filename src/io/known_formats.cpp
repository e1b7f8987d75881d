#include "io/known_formats.h"

#include <algorithm>

#include "base/error.h"
#include "io/packed/scheme.h"

namespace bitmill {

void require_known_formats(const Checkpoint& checkpoint) {
  const packed::Scheme scheme = packed::read_scheme(checkpoint.config());
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    // A model that is here whole may have tensors that cannot be decoded, as long as it does not need them.
    const auto tables = {"I8", "I16", "I32", "I64", "F64"};  // never weights in GGUF
    const bool is_due = checkpoint.is_outline() ? std::ranges::count(tables, tensor.type) == 0
                                                : !scheme.refusal.empty() && tensor.refusal == scheme.refusal;
    if (is_due) static_cast<void>(checkpoint.find(tensor.name));  // whose error names the tensor
  }
  if (!scheme.refusal.empty()) fail(ErrorKind::unsupported, "{} {}", checkpoint.path().string(), scheme.refusal);
}

}  // namespace bitmill
