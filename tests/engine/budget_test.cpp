// What `auto` may lose. Nothing is computed and no clock is read: the time of a run is counted from the rows and the
// weights of the matmuls that the device is given, and from how often it has nothing queued.
#include <gtest/gtest.h>

#include "backends/cpu/cpu_device.h"
#include "engine/test_model.h"

namespace bitmill {
namespace {

enum class Guesser { ngrams, small_head, large_head, block };
enum class Machine { cpu, gpu, integrated_gpu, gpu_with_weights_on_cpu };

constexpr double kMostTime = 1 / 0.98;  // as a share of that without speculation

class Budget : public testing::TestWithParam<std::tuple<Guesser, Machine>> {
 protected:
  Budget() {
    const auto [guesser, machine] = GetParam();
    if (machine == Machine::gpu_with_weights_on_cpu) {
      model_.network().blocks.push_back({[this](Graph& graph, const Tensor& x) {
        const Network& other = on_cpu_.network();
        graph.add(Matmul{.x = x, .w = other.weights[other.head], .y = graph.activation(x.rows, other.vocab)});
      }});
    }
    if (guesser == Guesser::block) model_.add_block_head();
    if (guesser == Guesser::small_head || guesser == Guesser::large_head) model_.add_draft_head();
    // Filling a head's cache then reads 0.8% of the model's weights, or 6%, or 2.5% for the block.
    model_.deepen(guesser == Guesser::small_head ? 500 : guesser == Guesser::ngrams ? 0 : 60);
    WatchedDevice::State& state = device_.state();
    state.asynchronous = machine != Machine::cpu;
    state.integrated = machine == Machine::integrated_gpu;
    state.step_rows = 256;
    state.computes = false;
    state.time_of = [on_gpu = machine == Machine::gpu](std::span<const Op> ops) {
      double time = 0;
      for (const Op& op : ops) {
        const auto* matmul = std::get_if<Matmul>(&op);
        if (matmul == nullptr) continue;
        const auto rows = static_cast<double>(matmul->x.rows);
        const WeightShape& shape = matmul->w.weights->shape();
        time += static_cast<double>(shape.rows * shape.cols) * (!on_gpu    ? 0.7 + 0.3 * rows
                                                                : rows > 1 ? 1.2 + rows / 50
                                                                           : 1);
      }
      return time;
    };
    one_row_ = time_for({}, 1, 1, 1);
  }

  /// For `rounds` times `batch` requests.
  double time_for(EngineOptions options, int64_t batch, int64_t tokens, int rounds) {
    options.context = 1024;
    options.slots = batch;
    Engine engine = model_.engine(options);
    WatchedDevice::State& state = device_.state();
    state.time = 0;
    state.log.clear();
    for (int round = 0; round < rounds; ++round) {
      for (int64_t i = 0; i < batch; ++i) engine.submit({{1}, tokens});
      while (engine.busy()) engine.step();
    }
    int unread = 0;
    int idle = 0;
    for (const char call : state.log) {
      if (call == 'B') ++unread;
      if (call == 'W' && --unread == 0) ++idle;
    }
    return state.time + (state.asynchronous ? 0.1 * one_row_ * idle : 0);
  }

  double share_of_plain(int64_t draft_tokens, double acceptance, int64_t batch, int64_t tokens, int rounds = 1) {
    return time_for({.draft_tokens = draft_tokens, .assumed_acceptance = acceptance}, batch, tokens, rounds) /
           time_for({}, batch, tokens, rounds);
  }

  WatchedDevice device_{make_cpu_device({.threads = 1})};
  TestModel model_{device_, kDense};
  std::unique_ptr<Device> cpu_ = make_cpu_device({.threads = 1});
  TestModel on_cpu_{*cpu_, kDense};
  double one_row_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Engine, Budget,
                         testing::Combine(testing::Values(Guesser::ngrams, Guesser::small_head, Guesser::large_head,
                                                          Guesser::block),
                                          testing::Values(Machine::cpu, Machine::gpu)));
INSTANTIATE_TEST_SUITE_P(CostlyRows, Budget,
                         testing::Combine(testing::Values(Guesser::ngrams),
                                          testing::Values(Machine::integrated_gpu, Machine::gpu_with_weights_on_cpu)));

TEST_P(Budget, TextThatCannotBeGuessedLosesAtMostTwoPercent) {
  for (const int64_t batch : {1, 2, 4, 8, 16, 32, 33, 128}) {
    const double share = share_of_plain(kAutoDraftTokens, 0, batch, 256);
    EXPECT_LT(share, kMostTime) << "batch " << batch;
    RecordProperty(fmt::format("batch_{}", batch), fmt::format("{:.4f}", share));
  }
  EXPECT_GT(share_of_plain(1, 0, 1, 256), 1.1);  // without `auto`
}

// Each request starts with an estimate of its own, which a few lucky guesses mislead.
TEST_P(Budget, NorDoShortRequestsWhoseGuessesAreRightByChance) {
  for (const double acceptance : {0.0, 0.1, 0.2, 0.3}) {
    for (const int64_t batch : {1, 3}) {
      EXPECT_LT(share_of_plain(kAutoDraftTokens, acceptance, batch, 24, 40), kMostTime)
          << "batch " << batch << " at " << acceptance;
    }
  }
}

TEST_P(Budget, GoodGuessesKeepMostOfWhatAFixedDepthGains) {
  const double fixed = share_of_plain(3, 0.85, 1, 1000);
  EXPECT_LT(fixed, 0.9);
  EXPECT_LT(share_of_plain(kAutoDraftTokens, 0.85, 1, 1000), 1.1 * fixed);
  const double in_batch = std::min(share_of_plain(3, 0.85, 4, 1000), 1.0);
  EXPECT_LT(share_of_plain(kAutoDraftTokens, 0.85, 4, 1000), 1.1 * in_batch);
}

}  // namespace
}  // namespace bitmill
