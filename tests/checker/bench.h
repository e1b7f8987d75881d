// Runs small kernels through the checker.
#pragma once

#include <gtest/gtest.h>

#include <cstring>

#include "bitmill/error.h"
#include "gpu/checker/checker.h"
#include "gpu/lang/async.h"
#include "gpu/lang/warp.h"

namespace bitmill::gpu {

using Words = std::vector<uint32_t>;
using Body = std::function<void(KernelBuilder&)>;

inline Kernel build(const Target& target, int threads, const Body& body) {
  KernelBuilder k("test_kernel", target, {.threads = threads});
  body(k);
  return k.finish();
}

/// The message of the Error that `action` throws, or nothing.
inline std::string error_of(ErrorKind kind, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  return "";
}

inline testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << text << "' lacks '" << part << "'";
}

/// Kernels may name two buffers: "in", which holds the input, and "out", which starts unwritten.
class Bench {
 public:
  Bench(const Words& input, size_t output_words, uint64_t seed = 0)
      : checker_(seed, [this](const checker::LaunchCounts& latest) { counts = latest; }),
        in_(checker_.memory().allocate(4 * std::ssize(input))),
        out_(checker_.memory().allocate(4 * static_cast<int64_t>(output_words))),
        output_words_(output_words) {
    std::ranges::copy(std::as_bytes(std::span(input)), in_);
    std::memset(checker_.memory().history(std::bit_cast<uint64_t>(in_), 0), checker::GlobalMemory::kWritten,
                4 * input.size());
  }

  Words run(const std::vector<Kernel>& chain, std::array<uint32_t, 2> grid = {1, 1}) {
    const std::vector<checker::DecodedKernel> decoded(chain.begin(), chain.end());
    std::vector<std::vector<uint64_t>> args(chain.size());
    std::vector<checker::KernelLaunch> launches;
    for (size_t i = 0; i < chain.size(); ++i) {
      for (const auto& p : chain[i].parameters) args[i].push_back(std::bit_cast<uint64_t>(p.name == "in" ? in_ : out_));
      launches.push_back({&decoded[i], grid, args[i]});
    }
    checker_.run(launches);
    Words output(output_words_);
    std::memcpy(output.data(), out_, 4 * output_words_);
    return output;
  }

  checker::LaunchCounts counts;

 private:
  checker::Checker checker_;
  std::byte* in_;
  std::byte* out_;
  size_t output_words_;
};

inline Ptr<uint32_t> in(KernelBuilder& k) { return k.global<uint32_t>("in"); }
inline Ptr<uint32_t> out(KernelBuilder& k) { return k.global<uint32_t>("out"); }
inline Bytes bytes(Ptr<uint32_t> words) { return words.as<uint8_t>(); }

}  // namespace bitmill::gpu
