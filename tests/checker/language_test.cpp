// What the language records, and what the verifier refuses.
#include "checker/bench.h"
#include "gpu/ir/verify.h"
#include "gpu/ptx/printer.h"

namespace bitmill::gpu {
namespace {

using ir::Op;

int64_t count(Op op, const Body& body) { return std::ranges::count(build(kH100, 32, body).code, op, &ir::Inst::op); }

TEST(Language, FoldsConstantsAndIdentities) {
  const Kernel kernel = build(kH100, 32, [](KernelBuilder& k) {
    const U32 t = k.thread_index();
    out(k).store({(U32(6) * 7 - 43) >> 28, (t + 0) * 1 / 1, t * 0, select(U32(1) < 2, t, t + 1)});
  });
  ASSERT_EQ(kernel.code.size(), 3U);
  const std::vector<ir::Value>& stored = kernel.code.back().src;
  EXPECT_EQ(stored[1], U32(15).raw());
  EXPECT_EQ(stored[3], U32(0).raw());
  EXPECT_FALSE(stored[2].is_constant());
  EXPECT_EQ(stored[2], stored[4]);
}

TEST(Language, KeepsConstantOffsetsOutOfRegisters) {
  const Kernel kernel = build(kH100, 32, [](KernelBuilder& k) { (out(k) + 3 + k.thread_index() + 2).store(1); });
  EXPECT_EQ(kernel.code.back().imm, 20);
}

TEST(Language, ReusesValuesOnlyWithinTheirScope) {
  const auto use = [](KernelBuilder& k) { out(k).store(k.thread_index() * 3); };
  EXPECT_EQ(count(Op::mul,
                  [&](KernelBuilder& k) {
                    use(k);
                    k.when(k.lane() == 0, [&] { use(k); });
                  }),
            1);
  EXPECT_EQ(count(Op::mul,
                  [&](KernelBuilder& k) {
                    k.when(k.lane() == 0, [&] { use(k); }, [&] { use(k); });
                    use(k);
                  }),
            3);
  EXPECT_EQ(count(Op::load, [](KernelBuilder& k) { out(k).store(in(k).load() + in(k).load()); }), 2);
}

TEST(Language, DropsDeadCodeAndItsParameters) {
  const Kernel kernel = build(kH100, 32, [](KernelBuilder& k) {
    const Var<uint32_t> unused = k.variable(in(k).load());
    unused.add(k.lane());
    out(k).atomic_add(1);
  });
  ASSERT_EQ(kernel.code.size(), 2U);
  EXPECT_TRUE(kernel.code[1].dst.empty());
  ASSERT_EQ(kernel.parameters.size(), 1U);
  EXPECT_EQ(kernel.parameters[0].name, "out");
}

TEST(Language, PrintsTheSameInEitherOrderOfEvaluation) {
  const auto print = [](bool left_first) {
    return print_ptx(build(kH100, 32, [&](KernelBuilder& k) {
      const std::array<std::function<U32()>, 2> operands{
          [&] { return (in(k) + k.lane()).load() * 3; },
          [&] { return shuffle(k.scalar<uint32_t>("n") + k.lane(), 1); }};
      std::array<U32, 2> values;
      for (const bool left : {left_first, !left_first}) values[left ? 0 : 1] = operands[left ? 0 : 1]();
      out(k).store(values[0] - values[1]);
    }));
  };
  EXPECT_TRUE(contains(print(true), "shfl.sync.idx"));
  EXPECT_EQ(print(true), print(false));
}

std::string rejection(const Body& body, const Target& target = kH100, int threads = 32) {
  return error_of(ErrorKind::invalid_argument, [&] { build(target, threads, body); });
}

TEST(Verifier, RefusesAValueOutsideItsScope) {
  const auto leak = [](KernelBuilder& k) {
    U32 inner;
    k.when(k.lane() == 0, [&] { inner = in(k).load(); });
    out(k).store(inner);
  };
  EXPECT_TRUE(contains(rejection(leak), "outside the if or loop that made it, by load at language_test.cpp"));
}

TEST(Verifier, RefusesWhatPtxLacks) {
  EXPECT_TRUE(contains(rejection([](KernelBuilder& k) { abs(k.lane()); }), "does not make (u32) from (u32)"));
  EXPECT_TRUE(contains(rejection([](KernelBuilder& k) { shuffle(mul_wide(k.lane(), 3), 0); }), "from (u64, u32)"));
  EXPECT_TRUE(contains(rejection([](KernelBuilder& k) { load_matrices(bytes(in(k)), 4); }), "from (u64)"));
  EXPECT_TRUE(contains(rejection([](KernelBuilder& k) { load_matrices(k.shared<uint8_t>(512), 3); }), "out of range"));
  EXPECT_TRUE(contains(rejection([](KernelBuilder&) {}, kH100, 48), "whole warps"));
}

TEST(Verifier, RefusesHopperOpsElsewhere) {
  const auto fence = [](KernelBuilder& k) { fence_async_proxy(k); };
  EXPECT_EQ(rejection(fence, kH100), "");
  EXPECT_TRUE(contains(rejection(fence, kRtx4090), "needs Hopper"));
}

TEST(Verifier, RefusesMalformedCode) {
  const ir::Value r{ir::Type::u32, 0};
  const ir::Value one = U32(1).raw();
  const ir::Value yes = Bool(true).raw();
  const ir::Inst define{Op::thread_index, {r}};
  const auto verdict = [](const std::vector<ir::Inst>& code) {
    const Kernel kernel{.name = "k", .threads = 32, .registers = {ir::Type::u32}, .code = code};
    return error_of(ErrorKind::invalid_argument, [&] { ir::verify(kernel); });
  };
  EXPECT_EQ(verdict({define, {Op::begin_if, {}, {yes}}, {Op::begin_else}, {Op::end_if}}), "");
  EXPECT_TRUE(contains(verdict({{Op::add, {r}, {one}}}), "does not make"));
  EXPECT_TRUE(contains(verdict({{Op::add, {r}, {r, one}}}), "before it is defined"));
  EXPECT_TRUE(contains(verdict({define, define}), "written twice"));
  EXPECT_TRUE(contains(verdict({define, {Op::assign, {r}, {one}}}), "written twice"));
  EXPECT_TRUE(contains(verdict({{Op::assign, {r}, {one}}, {Op::barrier, {}, {r, one}}}), "must be read"));
  EXPECT_TRUE(contains(verdict({{Op::thread_index, {{ir::Type::u32, 1}}}}), "not a register"));
  EXPECT_TRUE(contains(verdict({{Op::begin_loop}, {Op::end_if}}), "closes nothing"));
  EXPECT_TRUE(contains(verdict({{Op::begin_if, {}, {yes}}, {Op::begin_else}, {Op::begin_else}}), "closes nothing"));
  EXPECT_TRUE(contains(verdict({{Op::begin_loop}}), "not closed"));
}

}  // namespace
}  // namespace bitmill::gpu
