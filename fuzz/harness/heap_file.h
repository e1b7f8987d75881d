// Here a `MappedFile` is a copy on the heap. ASan then sees a read one byte past its end, which a mapping's last page
// would hide, and a run takes no page faults.
#pragma once

namespace bitmill::fuzz {

/// Whether a GGUF or safetensors file is read as if megabytes of valid weights followed it.
void set_adding_weights(bool adding);

}  // namespace bitmill::fuzz
