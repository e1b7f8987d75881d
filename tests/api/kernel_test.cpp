// The public kernel language: each op against C++, in the checker and on a GPU, and each mistake against its error.
#include "bitmill/kernel.h"

#include <gtest/gtest.h>

#include <cmath>

namespace bitmill::kernel {
namespace {

constexpr int kThreads = 64;

class Kernels : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    try {
      context_.emplace(GetParam());
    } catch (const Error& error) {
      if (std::string_view(GetParam()) != "cuda") throw;
      GTEST_SKIP() << error.what();
    }
  }

  /// What each thread of one block computes from its index.
  template <class T>
  std::vector<T> run(const std::function<Value<T>(Builder&, const U32&)>& compute, std::vector<Argument> more = {}) {
    Builder k("test", kThreads);
    (k.global<T>("out") + k.thread_index()).store(compute(k, k.thread_index()));
    std::vector<T> results(kThreads);
    const auto out = context_->allocate(4 * kThreads);
    more.push_back({"out", out.get()});
    k.finish().launch(*context_, {}, more);
    context_->download(results.data(), out.get(), 4 * kThreads);
    return results;
  }

  template <class T>
  void expect(const std::function<Value<T>(Builder&, const U32&)>& compute, const std::function<T(uint32_t)>& expected,
              std::vector<Argument> more = {}, Where where = Where::current()) {
    std::vector<T> wanted;
    for (uint32_t t = 0; t < kThreads; ++t) wanted.push_back(expected(t));
    EXPECT_EQ(run(compute, std::move(more)), wanted) << "from line " << where.line();
  }

  std::optional<Context> context_;
};

TEST_P(Kernels, IntegersActAsInCpp) {
  const auto mix = [](const auto& t) { return ((t * 7 + 3) / 5 - t % 6) ^ ((~t & 0xF0F) | ((t << 20) >> 3)); };
  expect<uint32_t>([&](Builder&, const U32& t) { return mix(t); }, mix);
  expect<int32_t>(
      [](Builder& k, const U32& t) {
        const S32 s = convert<int32_t>(t) + k.scalar<int32_t>("shift");
        return fma(min(s, 9), max(-s, -4), abs(s)) + (s >> 1) + s / 3;
      },
      [](uint32_t t) {
        const int s = static_cast<int>(t) - 30;
        return std::min(s, 9) * std::max(-s, -4) + std::abs(s) + (s >> 1) + s / 3;
      },
      {{"shift", -30}});
  expect<uint32_t>(
      [](Builder& k, const U32& t) {
        return convert<uint32_t>((convert<uint64_t>(t) * k.scalar<uint64_t>("big")) >> 33);
      },
      [](uint32_t t) { return t * 128; }, {{"big", int64_t{1} << 40}});
  const auto test = [](const auto& t) {
    return ((t < 5) | (t >= 60) | ((t > 20) & (t <= 30) & (t != 25))) ^ !(t == 2);
  };
  expect<uint32_t>([&](Builder&, const U32& t) { return select(test(t), U32(1), U32(0)); }, test);
}

TEST_P(Kernels, Floats) {
  const std::vector<float> got = run<float>(
      [](Builder& k, const U32& t) {
        const F32 v = convert<float>(t + 1) * k.scalar<float>("scale");
        return exp2(v / 8.0F) + 3.0F * log2(v) + 5.0F * sqrt(v) + 7.0F * rsqrt(v);
      },
      {{"scale", 0.75F}});
  for (int t = 0; t < kThreads; ++t) {
    const double v = (t + 1) * 0.75;
    EXPECT_NEAR(got[t] / (std::exp2(v / 8) + 3 * std::log2(v) + 5 * std::sqrt(v) + 7 / std::sqrt(v)), 1, 1e-5);
  }
  expect<uint32_t>([](Builder&, const U32& t) { return to_f16(convert<float>(t + 1024)); },
                   [](uint32_t t) { return 0x6400 + t; });
  expect<uint32_t>([](Builder&, const U32& t) { return to_bf16(convert<float>(t + 128)); },
                   [](uint32_t t) { return 0x4300 + t; });
  expect<float>(
      [](Builder&, const U32& t) {
        return from_f16(t + 0x6400) + from_bf16(t + 0x4300) + bitcast<float>(t + 0x4B000000);
      },
      [](uint32_t t) { return static_cast<float>(1024 + 128 + (1 << 23) + 3 * t); });
}

TEST_P(Kernels, ControlFlow) {
  expect<uint32_t>(
      [](Builder& k, const U32& t) {
        const auto sum = k.variable<uint32_t>(100);
        k.loop(1, t, 2, [&](const U32& i) { sum.set(*sum + i); });
        k.when(t % 2 == 0, [&] { sum.set(*sum * 2); }, [&] { sum.set(*sum + 1); });
        k.repeat([&] {
          sum.set(*sum * 3);
          return *sum < 2000;
        });
        return *sum;
      },
      [](uint32_t t) {
        uint32_t sum = 100 + (t / 2) * (t / 2);
        sum = 3 * (t % 2 == 0 ? sum * 2 : sum + 1);
        while (sum < 2000) sum *= 3;
        return sum;
      });
}

TEST_P(Kernels, WarpsAndSharedMemory) {
  expect<uint32_t>([](Builder&, const U32& t) { return shuffle(t, 3) + 100 * shuffle_xor(t, 5) + 10000 * warp_sum(t); },
                   [](uint32_t t) { return t / 32 * 32 + 3 + 100 * (t ^ 5) + 10000 * (t < 32 ? 496 : 1520); });
  expect<float>([](Builder&, const U32& t) { return warp_max(convert<float>(t)); }, [](uint32_t t) { return t | 31; });
  expect<int32_t>([](Builder&, const U32& t) { return warp_max(-convert<int32_t>(t)); },
                  [](uint32_t t) { return t < 32 ? 0 : -32; });
  expect<uint32_t>(
      [](Builder& k, const U32& t) {
        const auto bytes = k.shared<uint8_t>(kThreads);
        const auto pairs = k.shared<uint16_t>(kThreads);
        (bytes + t).store(t + 0x100);
        k.sync_warp();
        (pairs + convert<uint64_t>(t)).store((bytes.as<uint16_t>() + t / 2).load());
        k.sync_block();
        return (pairs + 3 + (63 - t) + -3).load();
      },
      [](uint32_t t) { return ((63 - t) & ~1U) | ((63 - t) | 1) << 8; });
}

TEST_P(Kernels, EveryBlockOfTheGridRuns) {
  Builder k("count", kThreads);
  const U32 block = k.block_index(1) * k.block_count(0) + k.block_index(0);
  k.global<float>("total").atomic_add(convert<float>(block + k.block_count(1)));
  const Kernel kernel = k.finish();
  float sum = 0;
  const auto total = context_->allocate(4);
  context_->upload(total.get(), &sum, 4);
  for (const Grid grid : {Grid{3, 2}, Grid{0, 2}, Grid{}}) kernel.launch(*context_, grid, {{"total", total.get()}});
  context_->download(&sum, total.get(), 4);
  EXPECT_EQ(sum, kThreads * (15 + 6 * 2 + 1));
}

INSTANTIATE_TEST_SUITE_P(Public, Kernels, testing::Values("sim", "sim:rtx", "cuda"));

void expect_error(std::string_view part, const std::function<void(Builder&)>& action) {
  try {
    Builder k("wrong", kThreads);
    action(k);
    ADD_FAILURE() << "no error, and one with '" << part << "' was expected";
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(part), std::string_view::npos) << error.what();
  }
}

TEST(KernelMistakes, InWriting) {
  expect_error("C identifier", [](Builder& k) { k.scalar<float>("a b"); });
  expect_error("whole warps", [](Builder&) { Builder("odd", 33).finish(); });
  expect_error("two types", [](Builder& k) { k.global<float>("x") + k.scalar<uint64_t>("x"); });
  expect_error("shared memory", [](Builder& k) { k.shared<float>(INT32_MAX); });
  expect_error("only constants", [](Builder&) { sqrt(F32(2.0F)); });
  expect_error("another builder", [](Builder& k) { k.thread_index() + Builder("other", 32).thread_index(); });
  expect_error("after finish", [](Builder& k) {
    const U32 t = k.thread_index();
    k.finish();
    t + 1;
  });
  expect_error("does not make (f32)", [](Builder& k) {
    k.scalar<float>("x") << 1;
    k.finish();
  });
  expect_error("outside the if", [](Builder& k) {
    F32 inner;
    k.when(k.thread_index() == 0, [&] { inner = k.global<float>("x").load(); });
    k.global<float>("x").store(inner);
    k.finish();
  });
}

TEST(KernelMistakes, InLaunching) {
  const Context sim("sim");
  const auto memory = sim.allocate(4 * kThreads);
  const Argument out{"out", memory.get()};
  Builder k("fill", kThreads);
  (k.global<uint32_t>("out") + k.thread_index() + k.scalar<uint32_t>("skip")).store(1);
  const Kernel fill = k.finish();
  const auto refuses = [&](std::string_view part, const std::vector<Argument>& arguments, Grid grid = {}) {
    expect_error(part, [&](Builder&) { fill.launch(sim, grid, arguments); });
  };
  fill.launch(sim, {}, {out, {"skip", 0}});
  refuses("'skip' is missing", {out});
  refuses("given twice", {out, out});
  refuses("no parameter 'step'", {out, {"step", 0}});
  refuses("must be a uint32_t", {out, {"skip", -1}});
  refuses("must be a uint32_t", {out, {"skip", 1.0F}});
  refuses("must be a pointer", {{"out", 64}});
  refuses("not in the memory of sim", {{"out", &k}});
  refuses("a grid has at most", {out, {"skip", 0}}, {1, 1 << 16});
  refuses("out of bounds", {out, {"skip", 1}});
  expect_error("not on ref", [&](Builder&) { fill.launch(Context("ref"), {}, {}); });
}

TEST(KernelMistakes, TheCheckerNamesTheCallersLine) {
  const auto line = Where::current().line() + 2;
  expect_error("kernel_test.cpp:" + std::to_string(line), [](Builder& k) {
    k.shared<uint32_t>(1).store(k.thread_index());
    k.finish().launch(Context("sim"), {}, {});
  });
}

}  // namespace
}  // namespace bitmill::kernel
