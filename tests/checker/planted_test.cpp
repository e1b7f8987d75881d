// Each kernel here is written twice, with a bug and without. The checker must name the bug's line, and pass the other.
#include "checker/bench.h"

namespace bitmill::gpu {
namespace {

struct Plant {
  bool bug = false;
  uint32_t line = 0;

  void blame_next_line(Where where = Where::current()) { line = where.line() + 1; }
};

using Planted = std::function<void(KernelBuilder&, Plant&)>;

struct Setting {
  int threads = 64;
  bool hopper_only = false;
  bool chained = false;  // after a kernel that writes the first 64 words of "out"
};

void expect_report(const std::string& what, Setting setting, const Planted& body) {
  for (const Target& target : {kH100, kRtx4090}) {
    if (setting.hopper_only && !target.is_hopper()) continue;
    for (const bool bug : {false, true}) {
      Plant plant{bug};
      std::vector<Kernel> chain;
      if (setting.chained) {
        chain.push_back(build(target, 64, [](KernelBuilder& k) { (out(k) + k.thread_index()).store(1); }));
      }
      chain.push_back(build(target, setting.threads, [&](KernelBuilder& k) { body(k, plant); }));
      for (uint64_t seed = 0; seed < 8; ++seed) {
        const std::string report = error_of(ErrorKind::device, [&] { Bench(Words(1024, 0), 1024, seed).run(chain); });
        if (!bug) {
          ASSERT_EQ(report, "");
          continue;
        }
        ASSERT_TRUE(contains(report, "test_kernel, block (0, 0), thread "));
        ASSERT_TRUE(contains(report, what));
        if (plant.line != 0) {
          ASSERT_TRUE(contains(report, "planted_test.cpp:" + std::to_string(plant.line)));
        }
      }
    }
  }
}

void emit(KernelBuilder& k, U32 value) { (out(k) + 512 + k.thread_index()).store(value); }

Mbarrier make_mbarriers(KernelBuilder& k, const std::vector<int>& arrivals) {
  const Mbarrier first = Mbarrier::allocate(k, static_cast<int>(arrivals.size()));
  k.when(k.thread_index() == 0, [&] {
    for (size_t i = 0; i < arrivals.size(); ++i) first[i].init(arrivals[i]);
  });
  k.sync_block();
  return first;
}

TEST(Planted, OutOfBounds) {
  expect_report("thread 63, store at", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    (out(k) + k.thread_index() + (p.bug ? 961 : 960)).store(1);
  });
  expect_report("out of bounds", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    emit(k, (in(k) + k.thread_index() + (p.bug ? -1 : 0)).load());
  });
  expect_report("out of bounds", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    (k.shared<uint32_t>(p.bug ? 63 : 64) + k.thread_index()).store(1);
  });
}

TEST(Planted, Misaligned) {
  expect_report("misaligned", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    emit(k, (in(k) + (p.bug ? 2 : 4)).load(4)[3]);
  });
  expect_report("misaligned", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    (k.shared<uint32_t>(256) + k.thread_index() * (p.bug ? 3 : 4)).store(Vals<uint32_t>(2));
  });
}

TEST(Planted, Unwritten) {
  expect_report("unwritten", {}, [](KernelBuilder& k, Plant& p) {
    const Ptr<uint32_t> mine = out(k) + k.thread_index();
    mine.as<uint16_t>().store(1);
    if (!p.bug) (mine.as<uint16_t>() + 1).store(1);
    p.blame_next_line();
    emit(k, mine.load());
  });
  expect_report("unwritten", {}, [](KernelBuilder& k, Plant& p) {
    const Ptr<uint32_t> mine = k.shared<uint32_t>(64) + k.thread_index();
    k.when(k.thread_index() < (p.bug ? 63 : 64), [&] { mine.store(1); });
    p.blame_next_line();
    emit(k, mine.load());
  });
}

TEST(Planted, ReadAfterWriteInAnotherWarp) {
  expect_report("race", {}, [](KernelBuilder& k, Plant& p) {
    const Ptr<uint32_t> words = k.shared<uint32_t>(64);
    (words + k.thread_index()).store(0);
    k.sync_block();
    p.blame_next_line();
    (words + k.thread_index()).store(k.thread_index());
    p.bug ? k.sync_warp() : k.sync_block();
    emit(k, (words + (k.thread_index() ^ 32)).load());
  });
}

TEST(Planted, ShufflesDoNotOrderTheLanesOfAWarp) {
  expect_report("race", {}, [](KernelBuilder& k, Plant& p) {
    const Ptr<uint32_t> words = k.shared<uint32_t>(64);
    (words + k.thread_index()).store(0);
    k.sync_warp();
    const U32 sum = warp_sum((words + (k.thread_index() ^ 1)).load());
    if (!p.bug) k.sync_warp();
    p.blame_next_line();
    (words + k.thread_index()).store(sum);
  });
}

TEST(Planted, TwoWritersOfOneByte) {
  expect_report("race", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    (k.shared<uint8_t>(64) + k.thread_index() / (p.bug ? 2 : 1)).store(k.thread_index());
  });
}

TEST(Planted, AtomicsRaceWithLoadsButNotWithEachOther) {
  expect_report("race", {}, [](KernelBuilder& k, Plant& p) {
    const Ptr<uint32_t> total = k.shared<uint32_t>(1);
    total.store(0);
    k.sync_block();
    p.blame_next_line();
    total.atomic_add(1);
    if (!p.bug) k.sync_block();
    emit(k, total.load());
  });
}

TEST(Planted, ANamedBarrierOrdersOnlyItsOwnWarps) {
  expect_report("race", {.threads = 128}, [](KernelBuilder& k, Plant& p) {
    const Ptr<uint32_t> words = k.shared<uint32_t>(128);
    (words + k.thread_index()).store(0);
    k.sync_block();
    p.blame_next_line();
    (words + k.thread_index()).store(1);
    k.sync_threads(1 + k.warp() / 2, 64);
    emit(k, (words + (k.thread_index() ^ (p.bug ? 64 : 32))).load());
  });
}

TEST(Planted, Divergence) {
  expect_report("divergent", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    k.when(k.thread_index() < (p.bug ? 48 : 64), [&] { k.sync_block(); });
  });
  expect_report("divergent", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    k.when(k.thread_index() < (p.bug ? 16 : 32), [&] { emit(k, shuffle_xor(k.lane(), 1)); });
  });
}

TEST(Planted, Deadlock) {
  expect_report("deadlock", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    k.loop(p.bug ? k.warp() + 1 : U32(2), [&](U32) { k.sync_block(); });
  });
  expect_report("deadlock", {}, [](KernelBuilder& k, Plant& p) {
    const Mbarrier done = make_mbarriers(k, {p.bug ? 65 : 64});
    done.arrive();
    p.blame_next_line();
    done.await(0);
  });
}

TEST(Planted, MbarrierMisuse) {
  expect_report("too many arrivals", {}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    make_mbarriers(k, {p.bug ? 2 : 64}).arrive();
  });
  expect_report("race", {.threads = 32}, [](KernelBuilder& k, Plant& p) {
    const Mbarrier done = Mbarrier::allocate(k, 1);
    p.blame_next_line();
    k.when(k.lane() == 5, [&] { done.init(1); });
    if (!p.bug) k.sync_warp();
    done.await(1);
  });
}

TEST(Planted, CopyGroups) {
  const auto copy_twice = [](KernelBuilder& k) {
    const Ptr<uint32_t> stages = k.shared<uint32_t>(512);
    for (int i = 0; i < 2; ++i) {
      copy_async(bytes(stages + 256 * i + k.thread_index() * 4), bytes(in(k)));
      commit_copies(k);
    }
    await_copies(k, 1);
    return stages;
  };
  expect_report("copy not awaited", {}, [&](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    emit(k, (copy_twice(k) + (p.bug ? 256 : 0) + k.thread_index() * 4).load());
  });
  expect_report("copy not awaited", {}, [&](KernelBuilder& k, Plant& p) {
    const Ptr<uint32_t> stages = copy_twice(k);
    if (!p.bug) k.sync_warp();
    p.blame_next_line();
    emit(k, (stages + (k.thread_index() ^ 1) * 4).load());
  });
}

enum class RingBug { wrong_parity, one_lane_waits, early_release, no_wait_for_room };

/// Warp 0 fills one stage four times, and warp 1 reads it.
Planted ring(RingBug kind) {
  return [kind](KernelBuilder& k, Plant& p) {
    const auto has = [&](RingBug bug) { return p.bug && kind == bug; };
    const Ptr<uint32_t> stage = k.shared<uint32_t>(128);
    (stage + k.thread_index() * 2).store(Vals<uint32_t>(2));
    const Mbarrier full = make_mbarriers(k, {k.target().is_hopper() ? 1 : 32, 1});
    const Mbarrier empty = full[1];
    const auto produce = [&](U32 i) {
      if (!has(RingBug::no_wait_for_room)) empty.await(~i & 1);
      if (!k.target().is_hopper()) {
        copy_async(bytes(stage + k.lane() * 4), bytes(in(k) + i * 128 + k.lane() * 4));
        return full.arrive_after_copies();
      }
      k.when(k.lane() == 0, [&] {
        full.expect(512);
        full.bulk_copy(bytes(stage), bytes(in(k) + i * 128), 512);
      });
    };
    const auto consume = [&](U32 i) {
      const Bool waits = has(RingBug::one_lane_waits) ? k.lane() == 0 : Bool(true);
      k.when(waits, [&] { full.await((has(RingBug::wrong_parity) ? ~i : i) & 1); });
      if (kind != RingBug::no_wait_for_room && kind != RingBug::wrong_parity) p.blame_next_line();
      emit(k, (stage + k.lane() * 4).load());
      if (!has(RingBug::early_release)) k.sync_warp();
      k.when(k.lane() == 0, [&] { empty.arrive(); });
    };
    k.when(k.warp() == 0, [&] { k.loop(4, produce); }, [&] { k.loop(4, consume); });
  };
}

TEST(Planted, Rings) {
  expect_report("copy not awaited", {}, ring(RingBug::one_lane_waits));
  expect_report("race", {}, ring(RingBug::early_release));
  // Which rule these two break first depends on the schedule.
  expect_report("planted_test.cpp", {}, ring(RingBug::wrong_parity));
  expect_report("planted_test.cpp", {}, ring(RingBug::no_wait_for_room));
}

TEST(Planted, BulkCopies) {
  const auto copy = [](int expected, bool await) {
    return [=](KernelBuilder& k, Plant& p) {
      const Mbarrier full = make_mbarriers(k, {1});
      const Bytes stage = k.shared<uint8_t>(64);
      k.when(k.thread_index() == 0, [&] {
        full.expect(p.bug ? expected : 64);
        p.blame_next_line();
        full.bulk_copy(stage, bytes(in(k)), 64);
      });
      if (await) p.blame_next_line();
      if (await || !p.bug) full.await(0);
    };
  };
  expect_report("deadlock", {.hopper_only = true}, copy(80, true));
  expect_report("the block ends while", {.hopper_only = true}, copy(64, false));
}

enum class WgmmaBug { early_read, early_overwrite, no_fence, no_proxy_fence, tile_alignment };

Planted multiply_once(WgmmaBug kind) {
  return [kind](KernelBuilder& k, Plant& p) {
    const auto has = [&](WgmmaBug bug) { return p.bug && kind == bug; };
    const Ptr<uint32_t> tile = k.shared<uint32_t>(512, 1024);
    (tile + k.thread_index() * 4).store(Vals<uint32_t>(4));
    if (!has(WgmmaBug::no_proxy_fence)) fence_async_proxy(k);
    k.sync_block();
    const Vars<float> sums = k.variables<float>(4);
    const Vals<uint32_t> a = in(k).load(4);
    if (!has(WgmmaBug::no_fence)) fence_wgmma(k);
    p.blame_next_line();
    wgmma(sums, a, SwizzledTile(bytes(tile) + (has(WgmmaBug::tile_alignment) ? 128 : 0)));
    commit_wgmma(k);
    if (has(WgmmaBug::early_read)) p.blame_next_line();
    await_wgmma(k, has(WgmmaBug::early_read) || has(WgmmaBug::early_overwrite) ? 1 : 0);
    if (kind == WgmmaBug::early_read) emit(k, bitcast<uint32_t>(*sums[0]));
    k.sync_block();
    (tile + k.thread_index()).store(1);
  };
}

TEST(Planted, Wgmma) {
  const Setting setting{.threads = 128, .hopper_only = true};
  expect_report("wgmma not awaited", setting, multiply_once(WgmmaBug::early_read));
  expect_report("may still be being read", setting, multiply_once(WgmmaBug::early_overwrite));
  expect_report("no wgmma fence", setting, multiply_once(WgmmaBug::no_fence));
  expect_report("no proxy fence", setting, multiply_once(WgmmaBug::no_proxy_fence));
  expect_report("misaligned", setting, multiply_once(WgmmaBug::tile_alignment));
}

TEST(Planted, DependentLaunch) {
  expect_report("previous kernel not awaited", {.chained = true}, [](KernelBuilder& k, Plant& p) {
    k.when(k.thread_index() < (p.bug ? 1 : 64), [&] { k.await_previous_kernel(); });
    p.blame_next_line();
    (out(k) + 64 + k.thread_index()).store(1);
  });
  expect_report("previous kernel not awaited", {.chained = true}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    const U32 early = (p.bug ? out(k) : in(k)).load();
    k.await_previous_kernel();
    emit(k, early);
  });
  expect_report("not constant", {.chained = true}, [](KernelBuilder& k, Plant& p) {
    k.await_previous_kernel();
    p.blame_next_line();
    emit(k, out(k).with(p.bug ? ir::Cache::once : ir::Cache::normal).load());
  });
  expect_report("ends without waiting", {.chained = true}, [](KernelBuilder& k, Plant& p) {
    p.blame_next_line();
    k.when(k.block_index() == (p.bug ? 1 : 0), [&] { k.await_previous_kernel(); });
  });
}

TEST(Chains, AKernelThatReleasesAfterItsWaitVouchesForThoseBeforeIt) {
  const auto run = [](bool releases_early) {
    const Kernel middle = build(kH100, 32, [&](KernelBuilder& k) {
      if (releases_early) k.release_next_kernel();
      k.await_previous_kernel();
      k.release_next_kernel();
    });
    const Kernel last = build(kH100, 32, [](KernelBuilder& k) {
      const U32 early = out(k).load();
      k.await_previous_kernel();
      (out(k) + 1).store(early);
    });
    return Bench({0}, 2).run({build(kH100, 32, [](KernelBuilder& k) { out(k).store(7); }), middle, last});
  };
  EXPECT_EQ(run(false), (Words{7, 7}));
  EXPECT_TRUE(contains(error_of(ErrorKind::device, [&] { run(true); }), "previous kernel not awaited"));
}

TEST(Chains, WhatAnEarlierChainWroteIsConstant) {
  Bench bench({0}, 2);
  bench.run({build(kH100, 32, [](KernelBuilder& k) { out(k).store(7); })});
  const Kernel copy =
      build(kH100, 32, [](KernelBuilder& k) { (out(k) + 1).store(k.constant<uint32_t>("out").load()); });
  EXPECT_EQ(bench.run({copy}), (Words{7, 7}));
}

}  // namespace
}  // namespace bitmill::gpu
