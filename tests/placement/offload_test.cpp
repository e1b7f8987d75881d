// Whole models in less memory than they need.
#include <gtest/gtest.h>

#include "backends/devices.h"
#include "base/byte_size.h"
#include "base/resources.h"
#include "placement/offload_device.h"
#include "placement/placed_weights.h"
#include "placement/random_qwen.h"

namespace bitmill {
namespace {

using enum RandomQwen::Kind;

constexpr double kOnGpu = 5e-3;
constexpr double kOnCpu = 3e-2;  // which rounds activations to int8

/// The least budget, in steps of 4 KiB, whose placement is as `wanted` says.
int64_t budget_for(const RandomQwen& files, const ModelOptions& options,
                   const std::function<bool(const Placement&)>& wanted) {
  const Checkpoint checkpoint(files.path());
  const Network network = describe_network(checkpoint, {parse_quantization(options.quantize)});
  const auto device = open_device(options.device);
  const auto is_enough = [&](int64_t bytes) {
    limit_gpu_memory(*device, bytes);
    bool enough = false;
    error_of([&] { enough = wanted(place_weights(*device, network, {{.context = options.context}, 1 << 30})); });
    return enough;
  };
  int64_t bytes = 64 << 10;
  while (bytes < 4 << 20 && !is_enough(bytes)) bytes += 4 << 10;
  return bytes;
}

bool any_placement(const Placement& /*placement*/) { return true; }

TEST(Offload, ExpertsGiveTheSameBitsWhateverIsCached) {
  const RandomQwen files({.kind = experts, .layers = 3});
  ModelOptions options{.device = "sim", .threads = 1, .context = 32, .quantize = "Q8_0", .deterministic = true};
  const std::vector<float> whole = logits_of(files, options, 4, 4);
  for (const int64_t slots : {1, 4}) {
    const auto has_slots = [&](const WeightHome& weight) { return weight.slots == slots; };
    options.gpu_memory =
        budget_for(files, options, [&](const Placement& p) { return std::ranges::any_of(p.homes, has_slots); });
    std::string note;
    options.on_note = [&](std::string_view text) { note = text; };
    EXPECT_EQ(logits_of(files, options, 4, 2), whole) << slots;
    EXPECT_NE(note.find("of experts in host memory"), std::string::npos) << note;
  }
}

TEST(Offload, ADenseModelKeepsItsLastLayersOnTheCpu) {
  const RandomQwen files({.kind = dense, .layers = 3});
  ModelOptions options{.device = "sim", .threads = 1, .context = 32, .quantize = "Q8_0"};
  options.gpu_memory = budget_for(files, options, [](const Placement& p) {
    return std::ranges::count(p.homes, Home::cpu, &WeightHome::home) == 5;
  });
  LoadedModel model(files.path(), options);
  model.load(options);
  std::string on_cpu;
  const std::vector<WeightInfo> weights = model.network().weights.list();
  for (size_t i = 0; i < weights.size(); ++i) {
    if (model.placement().homes[i].home == Home::cpu)
      on_cpu += fmt::format("{}.{} ", weights[i].layer, weights[i].role);
  }
  EXPECT_EQ(on_cpu, "-1.token_embd 1.ffn_gate 1.ffn_down 2.ffn_gate 2.ffn_down ");
  const auto engine = model.make_engine(0, 1);
  const std::vector<float> wanted = logits_of(files, {.device = "ref", .quantize = "Q8_0"}, 4, 4);
  for (const int chunk : {1, 4}) EXPECT_LT(relative_error(logits_of(*engine, 4, chunk), wanted), kOnCpu);
}

// Float weights, since rounding could make a router choose otherwise.
TEST(Offload, EveryKindRunsInTheLeastBudget) {
  for (const auto kind : {dense, experts, recurrent}) {
    const RandomQwen files({.kind = kind});
    ModelOptions options{.device = "sim:rtx", .threads = 1, .context = 32};
    options.gpu_memory = budget_for(files, options, any_placement);
    const std::vector<float> wanted = logits_of(files, {.device = "ref"}, 11, 11);
    EXPECT_LT(relative_error(logits_of(files, options, 11, 10), wanted), kOnGpu);
    options.gpu_memory -= 4 << 10;
    EXPECT_NE(error_of([&] { logits_of(files, options, 1, 1); }).find("even with the weights on the CPU"),
              std::string::npos);
  }
}

TEST(Offload, RunsFromTheFileWhenTheHostIsFull) {
  const RandomQwen files({.kind = experts, .layers = 4});
  const Checkpoint checkpoint(files.path());
  const auto card = open_device("sim");
  const auto cpu = open_device("cpu", 1);
  Network network = describe_network(checkpoint);
  limit_gpu_memory(*card, network.weights.bytes() * 3 / 4);
  EXPECT_TRUE(place_weights(*card, network, {{.context = 32}, 1 << 30}).has(Home::cached));
  Placement placement = place_weights(*card, network, {{.context = 32}, 0});
  EXPECT_FALSE(placement.has(Home::cached) || placement.has(Home::cpu));
  load_placed(network, checkpoint, *card, *cpu, placement, {.threads = 1});
  EXPECT_NE(describe(placement, network, *card).find("from the file, for lack of host memory"), std::string::npos);
  OffloadDevice device(*card, *cpu, placement.step_rows, placement.kept_free);
  Engine engine(device, network, {.context = 32});
  EXPECT_LT(relative_error(logits_of(engine, 2, 2), logits_of(files, {.device = "ref"}, 2, 2)), kOnGpu);
}

/// The CPU in a control group that has `limit`, of which other processes hold `held`, on a machine with much memory.
/// The system's files are made up under `root`.
class ContainedCpu final : public ForwardingDevice {
 public:
  ContainedCpu(Device& cpu, const std::string& root, int version, int64_t limit, int64_t held)
      : ForwardingDevice(cpu), root_(root) {
    const std::filesystem::path group = root_ / (version == 1 ? "sys/fs/cgroup/memory/box" : "sys/fs/cgroup/box");
    create_directories(group);
    create_directories(root_ / "proc/self");
    std::ofstream(root_ / "proc/meminfo") << "MemAvailable: 900000000 kB\n";
    std::ofstream(root_ / "proc/self/cgroup") << (version == 1 ? "4:memory:/box\n" : "0::/box\n");
    std::ofstream(group / (version == 1 ? "memory.limit_in_bytes" : "memory.max")) << limit;
    std::ofstream(group / "memory.stat") << (version == 1 ? "total_rss " : "anon ") << held << "\nfile 99999999\n";
  }

  [[nodiscard]] MemoryInfo memory() const override {
    const HostMemory host = host_memory(root_);
    return {host.available, host.total, true};
  }

 private:
  std::filesystem::path root_;
};

TEST(Offload, TooLittleHostMemoryIsNamedBeforeAnythingIsLoaded) {
  const RandomQwen files({.kind = experts, .layers = 8});
  const Checkpoint checkpoint(files.path());
  const auto real_cpu = open_device("cpu", 1);
  for (const int version : {1, 2}) {
    ContainedCpu cpu(*real_cpu, files.path(), version, 64 << 20, (64 << 20) - (512 << 10));
    const auto card = open_device("sim");
    Network network = describe_network(checkpoint, {parse_quantization("Q8_0")});
    limit_gpu_memory(*card, network.weights.bytes() / 2);
    Placement placement = place_weights(*card, network, {{.context = 32}, cpu.memory().free});
    const int64_t free = card->memory().free;
    const std::string error =
        error_of([&] { load_placed(network, checkpoint, *card, cpu, placement, {.threads = 1}); });
    EXPECT_TRUE(error.starts_with("too little host memory")) << error;
    EXPECT_NE(error.find("0.5 MiB is available of the 64.0 MiB"), std::string::npos) << error;
    EXPECT_EQ(card->memory().free, free);
  }
}

// Gated attention's rows are sorted at load. It is the last to leave the card, when the others have filled the host.
TEST(Offload, AFullHostKeepsItsMemoryForWeightsThatCannotStayInTheFile) {
  const RandomQwen files({.kind = recurrent});
  const Checkpoint checkpoint(files.path());
  const auto card = open_device("sim");
  const auto real_cpu = open_device("cpu", 1);
  ContainedCpu cpu(*real_cpu, files.path(), 2, 384 << 10, 0);
  Network network = describe_network(checkpoint);
  limit_gpu_memory(*card, budget_for(files, {.device = "sim", .context = 32}, any_placement));
  Placement placement = place_weights(*card, network, {{.context = 32}, cpu.memory().free});
  const auto is_sorted = [](const WeightInfo& weight) { return weight.role == "attn_q"; };
  const std::vector<WeightInfo> weights = network.weights.list();
  const Home& home = placement.homes[std::ranges::find_if(weights, is_sorted) - weights.begin()].home;
  EXPECT_EQ(home, Home::file);
  load_placed(network, checkpoint, *card, cpu, placement, {.threads = 1});
  EXPECT_EQ(home, Home::cpu);
  const PlacedBytes bytes = placed_bytes(placement, network);
  EXPECT_GT(bytes.file, 0);
  EXPECT_LE(bytes.cpu, 336 << 10);
}

TEST(Offload, AFileThatTablesAreReadFromMustStayWhole) {
  const RandomQwen files({.layers = 1});
  LoadedModel model(files.path(), {.device = "ref"});
  model.load({.device = "ref"});
  std::filesystem::resize_file(files.path() + "/model.safetensors", 8);
  model.require_intact();
  model.network().host_inputs.width = 1;
  EXPECT_THROW(model.require_intact(), Error);
}

TEST(Offload, NothingIsAllocatedBeyondTheBudget) {
  const auto device = open_device("sim");
  limit_gpu_memory(*device, 1000);
  Buffer first = device->allocate(600);
  EXPECT_EQ(device->memory().free, 400);
  EXPECT_NE(error_of([&] { device->allocate_queued(401, {}); }).find("--gpu-memory"), std::string::npos);
  first.reset();
  EXPECT_EQ(device->memory().free, 1000);
}

TEST(Offload, SizesAreReadAsPeopleTypeThem) {
  for (const char* text : {"1.5G", "1.5g", "1.5 GB", " 1.5GiB\n", "1536M", "1536 mib", "1610612736", "1610612736B"}) {
    EXPECT_EQ(parse_byte_size(text), 1610612736) << text;
  }
  for (const char* text : {"", "G", "0", "-1G", "1,5G", "1.2.3G", "10X", "10iB", "1e3", "10%", "9999999T"}) {
    EXPECT_NE(error_of([&] { parse_byte_size(text); }).find("is not a size"), std::string::npos) << text;
  }
}

}  // namespace
}  // namespace bitmill
