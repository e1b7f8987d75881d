// Times single ops on one device, with data that is not in a cache.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <map>

#include "backends/devices.h"
#include "base/error.h"
#include "base/sizes.h"
#include "bench/ops/workloads.h"

namespace bitmill::bench {
namespace {

constexpr const char* kUsage = R"(usage: ops_bench [--device D] [-t THREADS] [-r SAMPLES] [--cold MB] CASE|PRESET...

A case is one argument. A word with commas stands for each of its choices: "matmul Q4_K,Q6_K 1,8 4096 4096".
  matmul FORMAT M N K [in_place] [norm] [gated] [bias] [accumulate] [part=FORMAT:N]...   gated: N is of the gate alone
  layer FORMAT M [in_place] [fused]           the four matmuls of an 8B layer; fused: with norms, GLU and residuals
  experts FORMAT TOKENS N K EXPERTS SLOTS [down] [in_place] [norm] [gated] [accumulate]
  decode BATCH DEPTH, prefill ROWS DEPTH      both with [heads=32] [kv=8] [dim=128] [int8] [norm]
  delta BATCH ROWS [invariant]                Gated DeltaNet with 16 key heads and 32 value heads of 128
  norm M D [add] [centered]    elementwise M D [add] [glu] [gelu]    softmax M D    rope M D [dim=128]
  route TOKENS EXPERTS SLOTS   sample M VOCAB [argmax] [top_k] [top_p] [min_p]
Each also takes x=TYPE and y=TYPE: f32, which is the default, f16 or bf16.

Operands are used in turn until MB megabytes (200) have passed. Presets:
)";

std::map<std::string, std::vector<std::string>> presets() {
  const std::string formats =
      "Q4_0,Q4_1,Q5_0,Q5_1,Q8_0,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,IQ4_NL,IQ4_XS,MXFP4,mlx-2-g64-bf16,mlx-3-g64-bf16,"
      "mlx-4-g32-f32,mlx-4-g64-bf16,mlx-4-g128-f16,mlx-5-g64-bf16,mlx-6-g64-bf16,mlx-8-g64-bf16,mlx-mxfp4,mlx-nvfp4,"
      "mlx-mxfp8,F16,BF16";
  return {
      {"formats", {fmt::format("matmul {},F32 1 28672 4096", formats)}},
      {"formats-in-place", {fmt::format("matmul {},F32 1 28672 4096 in_place", formats)}},
      {"layers", {"layer mlx-4-g64-bf16,Q4_K,BF16 1,8,4096 x=bf16 y=bf16"}},
      {"gemm", {fmt::format("layer {} 4096 x=bf16 y=bf16", formats), "layer F32 4096"}},
      {"gemm-in-place", {fmt::format("layer {} 4096 x=bf16 y=bf16 in_place", formats)}},
      {"sweep",
       {"layer Q4_K 1,2,3,4,6,8,9,12,16,17,24,32,33,48,64,65,96,128,129,192,256,257,384,512,513,768,1024,1025,1536,"
        "2048,2049,3072,4096 fused"}},
      {"moe",
       {"experts Q4_K 1,8,512,4096 768 2048 128 8 norm gated",
        "experts Q4_K 1,8,512,4096 2048 768 128 8 down accumulate"}},
      {"attention", {"decode 1,8 128,4096,32768", "decode 1 32768 int8", "prefill 512,4096 0,16384"}},
      {"delta", {"delta 1,32 1", "delta 1 512,4096"}},
      {"rows",
       {"norm,elementwise,softmax,rope 16384 4096", "norm,elementwise,softmax,rope 16384 4096 x=bf16 y=bf16",
        "norm 16384 4096 add,centered x=bf16 y=bf16", "elementwise 16384 4096 add,glu,gelu x=bf16 y=bf16",
        "sample 1,8 128256 argmax,top_k,top_p", "route 1,4096 128 8"}},
  };
}

struct Settings {
  std::string device = "auto";
  int64_t threads = 0;
  int64_t samples = 7;
  int64_t cold_mb = 200;
  std::vector<std::string> cases;
};

Settings parse(std::span<char*> args) {
  Settings s;
  const std::map<std::string, int64_t*> numbers{{"-t", &s.threads}, {"-r", &s.samples}, {"--cold", &s.cold_mb}};
  const auto named = presets();
  for (size_t i = 0; i < args.size(); ++i) {
    const std::string arg = args[i];
    if (arg == "--help" || arg == "-h") return {};
    if (arg == "--device" || numbers.contains(arg)) {
      if (++i == args.size()) fail(ErrorKind::invalid_argument, "{} needs a value", arg);
      if (arg == "--device") s.device = args[i];
      if (arg != "--device") *numbers.at(arg) = parse_number(args[i], arg);
      continue;
    }
    for (const std::string& text : named.contains(arg) ? named.at(arg) : std::vector{arg}) {
      for (std::string& line : expand_lists(text)) s.cases.push_back(std::move(line));
    }
  }
  return s;
}

/// The median time of one launch. Short launches are chained, and runs are queued back to back, until the cost of
/// starting and of waiting is negligible.
double seconds_per_launch(Device& device, const Workload& work, int64_t samples) {
  constexpr double kChainFlops = 1e11;
  constexpr double kChainBytes = 2e9;
  constexpr double kLongestChain = 64;
  constexpr double kSampleSeconds = 0.01;
  const double wanted =
      std::clamp(std::min(kChainFlops / (work.flops + 1), kChainBytes / work.bytes), 1.0, kLongestChain);
  const int64_t launches = round_up<int64_t>(std::lround(wanted), std::ssize(work.launches));
  std::vector<Op> chain;
  for (int64_t i = 0; i < launches; ++i) {
    const std::vector<Op>& ops = work.launches[i % work.launches.size()];
    chain.insert(chain.end(), ops.begin(), ops.end());
  }
  const std::unique_ptr<Program> program = device.compile(std::move(chain));
  const auto time = [&](int64_t runs) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < runs; ++i) program->run();
    device.synchronize({});
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(runs);
  };
  time(1);
  const int64_t runs = std::lround(std::ceil(kSampleSeconds / time(1)));
  std::vector<double> times(samples);
  std::ranges::generate(times, [&] { return time(runs); });
  std::ranges::sort(times);
  return times[samples / 2] / static_cast<double>(launches);
}

int run(const Settings& settings) {
  if (settings.cases.empty()) {
    fmt::print("{}", kUsage);
    for (const auto& [name, lines] : presets()) fmt::print("  {}\n", name);
    return 0;
  }
  const std::unique_ptr<Device> device = open_device(settings.device, static_cast<int>(settings.threads));
  fmt::print("# {}: {}\n", device->name(), device->description());
  Stage stage(*device, settings.cold_mb * 1'000'000);
  int status = 0;
  for (const std::string& line : settings.cases) {
    try {
      const Workload work = build_workload(stage, Words(line));
      const double seconds = seconds_per_launch(*device, work, settings.samples);
      fmt::print("{:<60} {:10.2f} us {:8.1f} GB/s {:8.3f} TFLOP/s\n", line, seconds * 1e6, work.bytes / seconds * 1e-9,
                 work.flops / seconds * 1e-12);
    } catch (const Error& error) {
      fmt::print("{:<60} error: {}\n", line, error.what());
      status = 1;
    }
    std::fflush(stdout);
  }
  return status;
}

}  // namespace
}  // namespace bitmill::bench

int main(int argc, char** argv) {
  try {
    return bitmill::bench::run(bitmill::bench::parse(std::span(argv, argc).subspan(1)));
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
