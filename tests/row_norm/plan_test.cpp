// Plans need no GPU, so these run over many cards and problems.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>

#include "common/cards.h"
#include "common/plan/cpu.h"
#include "row_norm/plan/forced.h"
#include "row_norm/plan/plan.h"

namespace foldnorm::plan {
namespace {

struct Problem {
  RowNormForward forward;
  RowNormBackward backward;
};

Problem dense(std::int64_t rows, std::int64_t width, DType dtype, int offset = 0) {
  const ConstRows input = {&memory[offset], dtype, width};
  const Rows output = {memory.data(), dtype, width};
  return {{.rows = rows,
           .width = width,
           .input = input,
           .weight = {memory.data(), dtype},
           .bias = {memory.data(), dtype},
           .output = output},
          {.rows = rows,
           .width = width,
           .input = input,
           .grad_output = input,
           .weight = {memory.data(), dtype},
           .grad_input = output,
           .grad_weight = {memory.data(), dtype},
           .grad_bias = {memory.data(), dtype}}};
}

Problem random_problem(std::mt19937& random) {
  const auto chance = [&](double p) { return std::bernoulli_distribution(p)(random); };
  const auto up_to_power = [&](double power) {
    return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution(0.0, power)(random)));
  };
  const std::int64_t width = up_to_power(chance(0.9) ? 17 : 30) * (chance(0.5) ? 8 : 1);
  const auto dtype = static_cast<DType>(random() % 3);
  const auto rows = up_to_power(34 - std::log2(static_cast<double>(width)));
  Problem problem = dense(rows, width, dtype, chance(0.8) ? 0 : 4);
  const auto some_dtype = [&] { return chance(0.7) ? dtype : DType::float32; };
  auto& [forward, backward] = problem;
  forward.weight.dtype = forward.bias.dtype = backward.weight.dtype = some_dtype();
  forward.output.dtype = backward.grad_output.dtype = some_dtype();
  if (chance(0.2))
    forward.input.stride = backward.input.stride = width + static_cast<std::int64_t>(random() % 9);
  if (chance(0.3)) {
    forward.sum = {memory.data(), some_dtype(), width};
    forward.residual = backward.grad_sum = backward.input = as_const(forward.sum);
    if (forward.sum.dtype != dtype) backward.grad_residual = forward.sum;
  }
  if (chance(0.3)) {
    forward.epilogue = backward.epilogue = {Gate::silu};
    backward.bias = forward.bias;
  }
  if (chance(0.2)) {
    backward.grad_weight = backward.grad_bias = {};
  } else if (chance(0.2)) {
    backward.grad_input = backward.grad_residual = {};
  }
  return problem;
}

void expect_launchable(const RowPass& pass, std::int64_t rows, std::int64_t width,
                       const Card& card) {
  const Geometry& geometry = pass.geometry;
  const int pack = pass.pack;
  const std::int64_t covered =
      pass.skeleton == Skeleton::unaligned ? unaligned_body(width, pack) : width;
  const std::int64_t piece = std::int64_t{geometry.packs} * geometry.threads * pack;
  EXPECT_GE(piece * geometry.pieces, covered);
  EXPECT_LT(piece * (geometry.pieces - 1), covered) << "an empty piece";
  EXPECT_LT(width - covered, kWarp);
  EXPECT_LE(pass.shared_bytes, card.shared_bytes);
  EXPECT_LE(geometry.cluster, card.max_cluster);
  EXPECT_GE(geometry.row_blocks, 1);
  if (geometry.reduces_in_grid) {
    const std::int64_t together = ceil_div(geometry.pieces * geometry.row_blocks, card.sms);
    EXPECT_LE(together * geometry.block_threads(), 512);
    EXPECT_LE(together * pass.shared_bytes, card.shared_bytes);
  }
  if (pass.skeleton == Skeleton::pipelined || pass.skeleton == Skeleton::cooperative) {
    EXPECT_LE(geometry.row_blocks, 65535);
  } else {
    EXPECT_GE(geometry.row_blocks * geometry.teams, rows);
  }
}

// As foldnorm/row_norm.h states it.
template <class Args>
std::int64_t most_workspace_bytes(const Args& args) {
  const std::int64_t input_bytes = args.rows * args.width * size_of(args.input.dtype);
  return std::max<std::int64_t>(input_bytes * 6 / 10 + 8 * args.width, 9 << 18);
}

TEST(RowNormPlan, EveryProblemHasOneOnEveryCard) {
  std::mt19937 random(0);
  for (int i = 0; i < 20000 && !HasFailure(); ++i) {
    const auto [forward, backward] = random_problem(random);
    for (const Card& card : kCards) {
      SCOPED_TRACE(testing::Message()
                   << "problem " << i << ": " << forward.rows << " x " << forward.width << ", "
                   << card.shared_bytes << " shared bytes");
      const auto check = [&](const auto& args) {
        RowNormPlan plan;
        ASSERT_NO_THROW(plan = make_plan(args, card, {}));
        expect_launchable(plan.pass, args.rows, args.width, card);
        EXPECT_LE(plan.workspace_bytes(), most_workspace_bytes(args)) << describe(plan);
        EXPECT_TRUE(!is_fused(args.epilogue) || plan.pass.skeleton == Skeleton::pipelined ||
                    (plan.pass.skeleton == Skeleton::registers && plan.pass.pack > 1));
        EXPECT_TRUE(args.width > 65536 || !plan.needs_whole_card()) << describe(plan);
      };
      check(forward);
      check(backward);
    }
    EXPECT_LE(make_cpu_plan(forward).workspace_bytes(), most_workspace_bytes(forward));
    EXPECT_LE(make_cpu_plan(backward).workspace_bytes(), most_workspace_bytes(backward));
  }
}

TEST(RowNormPlan, TheMapOfASplitRowHasRoomForTheSum) {
  std::mt19937 random(1);
  int split = 0;
  for (int i = 0; i < 20000 && !HasFailure(); ++i) {
    const RowNormForward args = random_problem(random).forward;
    for (const Card& card : kCards) {
      const RowNormPlan plan = make_plan(args, card, {});
      if (!plan.pass.geometry.split() || args.residual.data == nullptr) continue;
      ++split;
      const RowPass map = plan.map_of_sum.value_or(plan.pass);
      expect_launchable(map, args.rows, args.width, card);
      const int held_bytes = map.geometry.packs * map.pack * size_of(args.sum.dtype);
      if (map.staging.general) {
        EXPECT_GE(map.staging.inputs[0].pitch, map.staging.movers * held_bytes);
      } else {
        EXPECT_EQ(held_bytes, map.geometry.packs * kPackBytes);
      }
    }
  }
  EXPECT_GT(split, 1000);
}

// A variant that no plan picks only lengthens the build.
TEST(RowNormPlan, EveryVariantIsPicked) {
  enum Use : std::uint8_t { forward, backward, fused_forward, fused_backward };
  std::set<std::tuple<Use, Skeleton, bool, int>> picked;
  const auto note = [&](Use use, const RowPass& pass) {
    picked.emplace(use, pass.skeleton, pass.pack == 1, pass.variant);
  };
  std::mt19937 random(0);
  for (int i = 0; i < 70000; ++i) {
    const Problem problem = random_problem(random);
    const bool fuses = is_fused(problem.forward.epilogue);
    note(fuses ? fused_forward : forward, make_plan(problem.forward, kCards[0], {}).pass);
    note(fuses ? fused_backward : backward, make_plan(problem.backward, kCards[0], {}).pass);
  }
  const auto expect_all = [&](std::span<const Variant> variants, Use use, Skeleton skeleton,
                              bool is_ragged = false) {
    for (int i = 0; i < std::ssize(variants); ++i) {
      EXPECT_TRUE(picked.contains({use, skeleton, is_ragged, i}))
          << "use " << int{use} << ", skeleton " << static_cast<int>(skeleton) << ", variant " << i;
    }
  };
  for (const auto& [use, kernels] : {std::pair(forward, forward_kernels(false)),
                                     {backward, backward_kernels(false)},
                                     {fused_forward, forward_kernels(true)},
                                     {fused_backward, backward_kernels(true)}}) {
    expect_all(kernels.registers, use, Skeleton::registers);
    expect_all(kernels.pipelined, use, Skeleton::pipelined);
    expect_all(kernels.ragged, use, Skeleton::pipelined, true);
  }
  expect_all(kScalarVariants, forward, Skeleton::registers, true);
  expect_all(kScalarVariants, backward, Skeleton::registers, true);
  expect_all(kFullForward, forward, Skeleton::full);
  expect_all(kWideningForward, forward, Skeleton::widening);
  expect_all(kUnalignedForward, forward, Skeleton::unaligned);
  expect_all({&kCooperativeForward, 1}, forward, Skeleton::cooperative);
}

TEST(RowNormPlan, TheForwardCutIgnoresRowsAndAlignment) {
  const auto order_of_additions = [](const Problem& problem) {
    const RowPass pass = make_plan(problem.forward, kCards[0], {}).pass;
    return std::tuple(pass.skeleton == Skeleton::unaligned,
                      pass.skeleton == Skeleton::registers && pass.pack == 1, pass.geometry.packs,
                      pass.geometry.threads, pass.geometry.pieces);
  };
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (std::int64_t width = 1; width <= 8192; ++width) {
      const auto alone = order_of_additions(dense(1, width, dtype));
      ASSERT_EQ(alone, order_of_additions(dense(4096, width, dtype))) << width;
      ASSERT_EQ(alone, order_of_additions(dense(77, width, dtype, 4))) << width;
      const auto with_residual = [&](std::int64_t rows, int offset) {
        Problem problem = dense(rows, width, dtype, offset);
        problem.forward.residual = problem.forward.input;
        problem.forward.sum = problem.forward.output;
        return order_of_additions(problem);
      };
      ASSERT_EQ(with_residual(1, 0), with_residual(1 << 24, 4)) << width;
    }
  }
}

TEST(RowNormPlan, FewWideRowsSpreadOverTheCard) {
  const Geometry geometry =
      make_plan(dense(16, 16384, DType::float32).forward, kCards[0], {}).pass.geometry;
  EXPECT_GE(geometry.row_blocks * geometry.cluster, kCards[0].sms / 2);
}

TEST(RowNormPlan, NoGridReductionAndNoOlderCardOverlapsLaunches) {
  std::mt19937 random(2);
  for (int i = 0; i < 5000; ++i) {
    const auto check = [](const auto& args) {
      const RowPass pass = make_plan(args, kCards[0], {}).pass;
      EXPECT_NE(pass.overlaps, pass.geometry.reduces_in_grid);
      EXPECT_FALSE(make_plan(args, kCards[2], {}).pass.overlaps);
    };
    const auto [forward, backward] = random_problem(random);
    check(forward);
    check(backward);
  }
}

TEST(RowNormPlan, WideRowsAreReadOnce) {
  for (const std::int64_t width : {300'000, 1 << 20, 1 << 22}) {
    const RowNormForward args = dense(16, width, DType::float32).forward;
    EXPECT_EQ(make_plan(args, kCards[0], {}).pass.skeleton, Skeleton::cooperative) << width;
  }
  for (const std::int64_t width : {40'000, 131'073, 200'704, 262'143, 262'144}) {
    const auto [forward, backward] = dense(256, width, DType::bfloat16);
    EXPECT_FALSE(make_plan(forward, kCards[0], {}).pass.geometry.split()) << width;
    EXPECT_FALSE(make_plan(backward, kCards[0], {}).pass.geometry.split()) << width;
  }
  const RowNormBackward args = dense(512, 131072, DType::bfloat16).backward;
  EXPECT_TRUE(make_plan(args, kCards[2], {}).pass.geometry.reduces_in_grid) << "without clusters";
}

TEST(RowNormPlan, FrozenParametersNeedNoWorkspace) {
  RowNormBackward args = dense(16384, 4096, DType::bfloat16).backward;
  EXPECT_GT(make_plan(args, kCards[0], {}).workspace_bytes(), 0);
  args.grad_weight = args.grad_bias = {};
  EXPECT_EQ(make_plan(args, kCards[0], {}).workspace_bytes(), 0);
}

}  // namespace
}  // namespace foldnorm::plan
