// Each op computes what the PTX ISA says. Expected values are worked by hand, or by plain loops over whole matrices.
#include <cmath>

#include "base/half.h"
#include "checker/bench.h"

namespace bitmill::gpu {
namespace {

using ir::MmaKind;

uint32_t bits(float v) { return std::bit_cast<uint32_t>(v); }

Words run(int threads, const Words& input, size_t output_words, const Body& body) {
  return Bench(input, output_words).run({build(kH100, threads, body)});
}

/// Applies `op` to three words that are loaded from memory, so that nothing folds.
template <class T, class Function>
uint32_t apply(Function op, uint32_t a, uint32_t b = 0, uint32_t c = 0) {
  return run(32, {a, b, c}, 1, [&](KernelBuilder& k) {
    const Vals<uint32_t> v = in(k).load(3);
    out(k).store(bitcast<uint32_t>(op(bitcast<T>(v[0]), bitcast<T>(v[1]), bitcast<T>(v[2]))));
  })[0];
}

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define ON(T, expression, ...)                                                                                         \
  apply<T>([]([[maybe_unused]] Val<T> a, [[maybe_unused]] Val<T> b, [[maybe_unused]] Val<T> c) { return expression; }, \
           __VA_ARGS__)

U32 flag(Bool condition) { return select(condition, U32(1), U32(0)); }
U32 high_word(U64 v) { return convert<uint32_t>(v >> 32); }

TEST(Semantics, Integers) {
  EXPECT_EQ(ON(uint32_t, fma(a, b, c) - a, 0x80000001, 2, 5), 0x80000006U);
  EXPECT_EQ(ON(uint32_t, a / b * 100 + a % b, 47, 10), 407U);
  EXPECT_EQ(ON(uint32_t, a / 8 * 100 + a % 8, 47), 507U);
  EXPECT_EQ(ON(uint32_t, a / 0x80000000U, 0x80000001), 1U);
  EXPECT_EQ(ON(int32_t, a / b * 100 + a % b, -47, 10), -407U);
  EXPECT_EQ(ON(uint32_t, (a << b) | (a >> b), 0xFFFFFFFF, 32), 0U);
  EXPECT_EQ(ON(int32_t, a >> bitcast<uint32_t>(b), -8, 40), -1U);
  EXPECT_EQ(ON(int32_t, min(a, b) * 10 + abs(max(a, c)), -3, 2, -7), -27U);
  EXPECT_EQ(ON(uint32_t, min(a, b) ^ ~max(a, b), 0xFFFFFFF0, 2), 13U);
  EXPECT_EQ(ON(int32_t, flag((a < b) & !(b <= a)), -1, 1), 1U);
  EXPECT_EQ(ON(uint32_t, flag((a < b) | (a == b)), -1, 1), 0U);
  EXPECT_EQ(ON(uint32_t, count_bits(a) * 100 + count_leading_zeros(a) + count_leading_zeros(b), 0x00F10000, 0), 540U);
}

TEST(Semantics, PermutePicksBytesAndSpreadsSigns) {
  EXPECT_EQ(ON(uint32_t, permute(a, b, c), 0x33221100, 0x77665544, 0xFFFF1740), 0x11774400U);
  EXPECT_EQ(ON(uint32_t, permute(a, b, c), 0x00007F80, 0, 0x0198), 0x807F00FFU);
}

TEST(Semantics, WideIntegers) {
  EXPECT_EQ(ON(uint32_t, high_word(mul_wide(a, b) + convert<uint64_t>(c)), 0xFFFFFFFF, 3, 3), 3U);
  EXPECT_EQ(ON(uint32_t, high_word(convert<uint64_t>(a) << b), 5, 33), 10U);
  EXPECT_EQ(ON(int32_t, high_word(convert<uint64_t>(a)), -5), 0xFFFFFFFFU);
  EXPECT_EQ(ON(uint32_t, high_word(select(mul_wide(a, a) < mul_wide(b, b), mul_wide(a, c), mul_wide(b, c))), 1 << 17,
               1 << 16, 1 << 20),
            16U);
}

TEST(Semantics, Floats) {
  const uint32_t nan = 0xFFFFFFFF;
  EXPECT_EQ(ON(float, fma(a, a, b), bits(1 + 0x1p-12F), bits(-1)), bits(0x1p-11F + 0x1p-24F));
  EXPECT_EQ(ON(float, min(a, b) + max(b, a), nan, bits(2)), bits(4));
  EXPECT_EQ(ON(float, min(a, b), bits(0.0F), bits(-0.0F)), bits(-0.0F));
  EXPECT_EQ(ON(float, max(b, a), bits(0.0F), bits(-0.0F)), bits(0.0F));
  EXPECT_EQ(ON(float, a - a, bits(INFINITY)), 0x7FFFFFFFU);
  EXPECT_EQ(ON(float, flag(a != a) * 2 + flag((a == a) | (a < b) | (a >= b)), nan, 0), 2U);
  EXPECT_EQ(ON(float, round(a) / round(-b), bits(2.5F), bits(3.5F)), bits(-0.5F));
  EXPECT_EQ(ON(float, exp2(a) + log2(b) + sqrt(b) + rsqrt(b) + reciprocal(b), bits(3), bits(4)), bits(12.75F));
  EXPECT_EQ(ON(float, exp2(a), bits(-130)), 0U);
  EXPECT_NEAR(std::bit_cast<float>(ON(float, sin(a) - cos(a), bits(1))), 0.3011687F, 1e-6F);
}

TEST(Semantics, ConversionsRoundToEvenAndSaturate) {
  EXPECT_EQ(ON(float, convert<int32_t>(a), bits(-2.5F)), -2U);
  EXPECT_EQ(ON(float, convert<int32_t>(a), bits(3e9F)), 0x7FFFFFFFU);
  EXPECT_EQ(ON(float, convert<uint32_t>(a), bits(-4)), 0U);
  EXPECT_EQ(ON(float, convert<int32_t>(a), 0x7FC00000), 0U);
  EXPECT_EQ(ON(uint32_t, convert<float>(a), 0xFFFFFFFF), bits(0x1p32F));
  EXPECT_EQ(ON(int32_t, convert<float>(a), -3), bits(-3));
  EXPECT_EQ(ON(float, pack_f16(a, b), bits(1 + 0x1p-11F), bits(-1e5F)), 0xFC003C00U);
  EXPECT_EQ(ON(float, pack_bf16(a, b), bits(1 + 0x3p-8F), bits(-2)), 0xC0003F82U);
  EXPECT_EQ(ON(uint32_t, unpack_f16(a, 0) * unpack_f16(a, 1), 0xC0000001), bits(-0x1p-23F));
}

TEST(Semantics, E4m3RoundsToEvenAndSaturates) {
  EXPECT_EQ(ON(float, pack_e4m3(a, b), bits(1.0625F), bits(-1.1875F)), 0xBA38U);
  EXPECT_EQ(ON(float, pack_e4m3(a, b), bits(448), bits(-1e9F)), 0xFE7EU);
  EXPECT_EQ(ON(float, pack_e4m3(a, b), bits(0x1p-10F), bits(0x3p-10F)), 0x0200U);
  EXPECT_EQ(ON(float, pack_e4m3(a, b), bits(0xFp-10F), 0x7FC00000), 0x7F08U);
}

TEST(Semantics, HalfPairs) {
  EXPECT_EQ(ON(HalfPair, a * b - c, 0x42004000, 0x4000C000, 0x3C003C00), 0x4500C500U);  // (2, 3) (-2, 2) - 1
  EXPECT_EQ(ON(HalfPair, max(-a, b) + min(abs(b), a), 0x42004000, 0x4000C000), 0x44000000U);
  // 3 * 683 is halfway between 2048 and 2050. Adding 2^-24 decides it, and would be lost by rounding twice.
  EXPECT_EQ(ON(HalfPair, fma(a, b, c), 0x42004200, 0x61566156, 0x80010001), 0x68006801U);
}

TEST(Semantics, LanesExchange) {
  const Words got = run(64, {0}, 256, [](KernelBuilder& k) {
    const U32 t = k.thread_index();
    const U32 spread = bitcast<uint32_t>(warp_max(bitcast<int32_t>(t) - 40) - warp_min(bitcast<int32_t>(t) - 40));
    (out(k) + t * 4).store({shuffle(t, t + 33), shuffle_xor(t, 5), ballot(t % 32 < 3), warp_sum(t) + spread});
  });
  for (uint32_t t = 0; t < 64; ++t) {
    EXPECT_EQ(slice(got, 4 * t, 4), (Words{t / 32 * 32 + (t + 1) % 32, t ^ 5, 7, t < 32 ? 527U : 1551U}));
  }
}

TEST(Semantics, LanesTakeTheirOwnPaths) {
  const Words got = run(64, {0}, 64, [](KernelBuilder& k) {
    const Var<uint32_t> n = k.variable(k.thread_index() + 1);
    const Var<uint32_t> steps = k.variable<uint32_t>();
    k.when(*n != 1, [&] {
      k.repeat([&] {
        k.when(*n % 2 == 0, [&] { n.set(*n / 2); }, [&] { n.set(*n * 3 + 1); });
        steps.add(1);
        return *n != 1;
      });
    });
    (out(k) + k.thread_index()).store(*steps);
  });
  for (uint32_t t = 0; t < 64; ++t) {
    uint32_t steps = 0;
    for (uint32_t n = t + 1; n != 1; ++steps) n = n % 2 == 0 ? n / 2 : 3 * n + 1;
    EXPECT_EQ(got[t], steps);
  }
}

TEST(Semantics, NarrowAccessesAndAtomics) {
  Bench bench({0x8281FF80, 0}, 9);
  const Kernel kernel = build(kRtx4090, 32, [](KernelBuilder& k) {
    const Bytes staged = k.shared<uint8_t>(32);
    (staged + k.lane()).store((bytes(in(k)) + k.lane() % 4).load() >> 4);
    k.sync_warp();
    (out(k).as<uint16_t>() + k.lane() / 2).store((staged.as<uint16_t>() + k.lane() / 2).load());
    const U32 before = (in(k) + 1).atomic_add(k.block_index(0) + k.block_index(1) * k.block_count(0) + 1);
    k.when(k.lane() == 31, [&] { (out(k) + 8).store(before); });
  });
  EXPECT_EQ(bench.run({kernel}), (Words{0x08080F08, 0x08080F08, 0x08080F08, 0x08080F08, 0x08080F08, 0x08080F08,
                                        0x08080F08, 0x08080F08, 31}));
  bench.run({kernel}, {3, 2});
  EXPECT_EQ(bench.run({kernel})[8], 32U + 32 * 21 + 31);
}

TEST(Semantics, CopiesFillWithZerosAndCarryPoison) {
  const Words got = run(32, Words(4, 7), 256, [](KernelBuilder& k) {
    const Ptr<uint32_t> mine = k.shared<uint32_t>(128) + k.lane() * 4;
    k.when(
        k.lane() == 2, [&] { copy_async(bytes(mine), bytes(out(k) + 128)); },
        [&] { copy_async(bytes(mine), bytes(in(k) + k.lane() * 4), k.lane() == 0); });
    commit_copies(k);
    await_copies(k, 0);
    (out(k) + k.lane() * 4).store(mine.load(4));
  });
  EXPECT_EQ(slice(got, 3, 6), (Words{7, 0, 0, 0, 0, 0xFFFFFFFF}));
}

TEST(Semantics, LoadMatrices) {
  Words input(128);  // element i holds i
  for (uint32_t i = 0; i < 128; ++i) input[i] = 2 * i | (2 * i + 1) << 16;
  for (const bool transposed : {false, true}) {
    const Words got = run(32, input, 128, [&](KernelBuilder& k) {
      const Ptr<uint32_t> tile = k.shared<uint32_t>(128);
      (tile + k.lane() * 4).store((in(k) + k.lane() * 4).load(4));
      k.sync_warp();
      (out(k) + k.lane() * 4).store(load_matrices(bytes(tile) + (31 - k.lane()) * 16, 4, transposed));
    });
    for (uint32_t i = 0; i < 128; ++i) {
      const auto element = [&](uint32_t row, uint32_t column) { return (31 - i % 4 * 8 - row) * 8 + column; };
      const uint32_t g = i / 16;
      const uint32_t t = i / 4 % 4;
      EXPECT_EQ(got[i], transposed ? element(2 * t, g) | element(2 * t + 1, g) << 16
                                   : element(g, 2 * t) | element(g, 2 * t + 1) << 16);
    }
  }
}

// Small integers, which every element type holds exactly. A is not negative.
int a_at(int row, int k) { return (row * 7 + k * k * 3 + row * k) % 251; }
int b_at(int k, int n) { return (k * 5 + n * n + 3 * k * n) % 241 - 120; }

int product(int row, int n, int first_k, int depth) {
  int sum = 0;
  for (int k = 0; k < depth; ++k) sum += a_at(row, k) * b_at(first_k + k, n);
  return sum;
}

uint32_t encode(MmaKind kind, int v) {
  if (kind == MmaKind::u8_s8) return v & 0xFF;
  return kind == MmaKind::f16 ? float_to_f16(static_cast<float>(v)) : float_to_bf16(static_cast<float>(v));
}

/// Rows of 32 bytes.
void append_rows(Words& words, MmaKind kind, int rows, const std::function<int(int, int)>& at) {
  const int per_word = kind == MmaKind::u8_s8 ? 4 : 2;
  for (int i = 0; i < rows * 8; ++i) {
    uint32_t word = 0;
    for (int j = 0; j < per_word; ++j) word |= encode(kind, at(i / 8, i % 8 * per_word + j)) << 32 / per_word * j;
    words.push_back(word);
  }
}

Vals<uint32_t> load_a(KernelBuilder& k) {
  const Ptr<uint32_t> a = in(k) + (k.warp() * 16 + k.lane() / 4) * 8 + k.lane() % 4;
  return {a.load(), (a + 64).load(), (a + 4).load(), (a + 68).load()};
}

template <class T>
void store_c(KernelBuilder& k, const Vals<T>& c) {
  const int columns = 2 * static_cast<int>(c.size());
  const Ptr<int32_t> at = out(k).as<int32_t>() + (k.warp() * 16 + k.lane() / 4) * columns + k.lane() % 4 * 2;
  for (int i = 0; i < std::ssize(c); ++i)
    (at + (i / 4 * 8 + i % 2 + i / 2 % 2 * 8 * columns)).store(convert<int32_t>(c[i]));
}

TEST(Semantics, Mma) {
  for (const MmaKind kind : {MmaKind::f16, MmaKind::bf16, MmaKind::u8_s8}) {
    Words input;
    append_rows(input, kind, 16, a_at);
    append_rows(input, kind, 8, [](int n, int k) { return b_at(k, n); });
    const Words got = run(32, input, 128, [&](KernelBuilder& k) {
      const Ptr<uint32_t> column = in(k) + 128 + k.lane() / 4 * 8 + k.lane() % 4;
      const Vals<uint32_t> b{column.load(), (column + 4).load()};
      if (kind == MmaKind::u8_s8) return store_c(k, mma(load_a(k), b, Vals<int32_t>(4, 9)));
      store_c(k, mma(load_a(k), b, Vals<float>(4, 9.0F), kind));
    });
    for (int i = 0; i < 128; ++i) {
      ASSERT_EQ(static_cast<int>(got[i]), 9 + product(i / 8, i % 8, 0, kind == MmaKind::u8_s8 ? 32 : 16)) << i;
    }
  }
}

TEST(Semantics, WgmmaReadsSwizzledTiles) {
  constexpr int kN = 128;
  constexpr int kTileBytes = kN * 128;  // for 64 values of k
  for (const bool transposed : {false, true}) {
    const MmaKind kind = transposed ? MmaKind::bf16 : MmaKind::f16;
    Words input;
    append_rows(input, kind, 64, a_at);
    input.resize(512 + kTileBytes / 4);
    for (int i = 0; i < kN * 64; ++i) {
      const int k = i % 64;
      const int n = i / 64;
      const int row = transposed ? n / 64 * 64 + k : n;
      const int along = transposed ? n % 64 : k;
      input[512 + row * 32 + (along / 8 ^ row % 8) * 4 + along % 8 / 2] |= encode(kind, b_at(k, n)) << along % 2 * 16;
    }
    const Words got = run(128, input, 64 * kN, [&](KernelBuilder& k) {
      const Mbarrier full = Mbarrier::allocate(k, 1);
      const Bytes tile = k.shared<uint8_t>(kTileBytes, 1024);
      k.when(k.thread_index() == 0, [&] {
        full.init(1);
        full.expect(kTileBytes);
        full.bulk_copy(tile, bytes(in(k) + 512), kTileBytes);
      });
      k.sync_block();
      full.await(0);
      const Vars<float> sums = k.variables<float>(kN / 2, 5.0F);
      const Vals<uint32_t> a = load_a(k);
      const SwizzledTile b(tile, transposed, 64 * 128);
      const int k_step = transposed ? 16 * 128 : 32;
      fence_wgmma(k);
      wgmma(sums, a, b + k_step, kind, false);
      wgmma(sums, a, b + 3 * k_step, kind);
      commit_wgmma(k);
      await_wgmma(k, 0);
      store_c(k, read(sums));
    });
    for (int i = 0; i < 64 * kN; ++i) {
      ASSERT_EQ(static_cast<int>(got[i]), product(i / kN, i % kN, 16, 16) + product(i / kN, i % kN, 48, 16)) << i;
    }
  }
}

TEST(Counts, InstructionsAndBankConflicts) {
  const auto count = [](int stride, int width) {
    Bench bench({0}, 1);
    bench.run({build(kH100, 32,
                     [&](KernelBuilder& k) {
                       const Ptr<uint32_t> mine = k.shared<uint32_t>(32 * 36) + k.lane() * stride;
                       k.loop(3, [&](U32 i) { mine.store(Vals<uint32_t>(width, i)); });
                     })},
              {2, 1});
    EXPECT_EQ(bench.counts.instructions[ir::Op::store], 6);
    return bench.counts.bank_conflicts / 6;
  };
  EXPECT_EQ(count(1, 1), 0);
  EXPECT_EQ(count(2, 1), 1);
  EXPECT_EQ(count(32, 1), 31);
  EXPECT_EQ(count(33, 1), 0);
  EXPECT_EQ(count(32, 4), 28);
  EXPECT_EQ(count(36, 4), 0);
}

TEST(Scheduler, TheSeedDecidesTheOrder) {
  const auto tickets = [](uint64_t seed) {
    const Kernel kernel = build(kH100, 128, [](KernelBuilder& k) {
      k.when(k.lane() == 0, [&] { (out(k) + k.block_index() * 4 + k.warp()).store(in(k).atomic_add(1)); });
    });
    return Bench({0}, 16, seed).run({kernel}, {4, 1});
  };
  EXPECT_EQ(tickets(1), tickets(1));
  EXPECT_NE(tickets(1), tickets(2));
}

}  // namespace
}  // namespace bitmill::gpu
