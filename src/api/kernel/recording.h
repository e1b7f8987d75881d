// What lies behind the public kernel language. That is a narrow front for gpu/lang, which does all the recording: it
// hides the IR, so that the IR can change, and turns into errors the mistakes that gpu/lang takes for broken
// invariants.
#pragma once

#include <map>
#include <mutex>

#include "api/access.h"
#include "backends/gpu/runtime.h"
#include "base/error.h"
#include "bitmill/kernel.h"
#include "gpu/lang/builder.h"

namespace bitmill::kernel {

/// Every parameter that was declared. The IR keeps only those in use, and takes a pointer for a u64.
using Signature = std::map<std::string, std::pair<detail::Type, bool /*is_pointer*/>, std::less<>>;

struct detail::Recording {
  Recording(const std::string& kernel_name, int threads)
      : name(kernel_name), builder_(kernel_name, gpu::kRtx4090, {.threads = threads}) {}

  gpu::KernelBuilder& builder() {
    if (finished) refuse("the builder or one of its values is used after finish");
    return builder_;
  }
  [[noreturn]] void refuse(std::string_view why) const { fail(ErrorKind::invalid_argument, "{}: {}", name, why); }

  /// Throws if `term` is from another builder.
  [[nodiscard]] gpu::ir::Value raw(const Term& term) const;

  std::string name;
  Signature signature;
  bool finished = false;

 private:
  gpu::KernelBuilder builder_;
};

gpu::ir::Type ir_type(detail::Type type);
detail::Term term_of(std::shared_ptr<detail::Recording> recording, const gpu::ir::Value& value);
detail::Term term_of(std::shared_ptr<detail::Recording> recording, const gpu::Address& address);

struct BITMILL_HIDDEN Kernel::State {
  struct Loaded {
    Context context;
    std::unique_ptr<gpu::LoadedKernel> kernel;
  };

  gpu::ir::Kernel code;
  Signature signature;
  std::mutex mutex;
  std::map<const gpu::Runtime*, Loaded> loaded;
};

}  // namespace bitmill::kernel
