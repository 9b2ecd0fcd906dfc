#include <gtest/gtest.h>

#include "common/cards.h"
#include "row_norm/plan/conditioned.h"
#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

void expect_covers(const ConditionedPlan& plan, const ConditionedNorm& problem, const Card& card) {
  const Geometry& geometry = plan.geometry;
  EXPECT_LE(plan.shared_bytes, card.shared_bytes);
  EXPECT_GE(std::int64_t{plan.pack} * geometry.packs * geometry.threads * geometry.pieces,
            problem.width);
  EXPECT_GE(geometry.row_blocks * geometry.teams * plan.rows.turns,
            problem.rows[0] * problem.rows[2]);
}

void check_problem(Conditioning conditioning, DType dtype, int width, std::int64_t sets,
                   std::int64_t in_set) {
  const bool rotates = conditioning == Conditioning::rotation;
  const Volume rows = {memory.data(), dtype, {in_set * width, 0, width}};
  const Volume side = {memory.data(), dtype, {width, 0, 0}};
  ConditionedNormBackward backward = {.problem = {.conditioning = conditioning,
                                                  .rotated = rotates ? width : 0,
                                                  .rows = {sets, 1, in_set},
                                                  .width = width,
                                                  .input = as_const(rows),
                                                  .weight = as_const(side)},
                                      .grad_output = as_const(rows),
                                      .grad_input = rows,
                                      .grad_weight = side};
  ConditionedNorm& problem = backward.problem;
  if (rotates) {
    problem.cos = problem.sin = as_const(rows);
  } else {
    problem.gate = as_const(rows);
  }
  if (conditioning == Conditioning::modulation)
    backward.branch = backward.grad_sum = as_const(rows);
  for (const Card& card : kCards) {
    const ConditionedNormForward forward = {.problem = problem, .output = rows};
    expect_covers(make_plan(forward, card, {}), problem, card);
    expect_covers(make_plan(backward, card, {}), problem, card);
  }
}

TEST(ConditionedPlan, EveryProblemWithinTheLimitsGetsAValidOne) {
  for (const Conditioning conditioning : {Conditioning::modulation, Conditioning::gate_before,
                                          Conditioning::gate_after, Conditioning::rotation}) {
    for (const int width : {2, 6, 24, 100, 128, 510, 512, 1152, 4098, 6144, 8200, 65536}) {
      if (conditioning == Conditioning::rotation && width > kMostRotaryWidth) continue;
      for (const DType dtype : {DType::float32, DType::bfloat16}) {
        for (const auto& [sets, in_set] : {std::pair{1, 1}, {1, 1 << 22}, {77, 300}, {70000, 2}})
          check_problem(conditioning, dtype, width, sets, in_set);
      }
    }
  }
}

// Its rows are 4 sequences of tokens, each with some heads.
ConditionedRows rotation_of(std::int64_t tokens, std::int64_t heads, Strides weight, Strides cos,
                            Strides sin) {
  const auto with = [](Strides strides) { return Volume{memory.data(), DType::bfloat16, strides}; };
  const Volume rows = with({tokens * heads * 128, heads * 128, 128});
  const ConditionedNormForward args = {.problem = {.conditioning = Conditioning::rotation,
                                                   .rotated = 128,
                                                   .rows = {4, tokens, heads},
                                                   .width = 128,
                                                   .input = as_const(rows),
                                                   .weight = as_const(with(weight)),
                                                   .cos = as_const(with(cos)),
                                                   .sin = as_const(with(sin))},
                                       .output = rows};
  return make_plan(args, kCards[0], {}).rows;
}

TEST(ConditionedPlan, ATeamTakesOnlyRowsThatRotateAlike) {
  using Step = std::array<unsigned, 3>;
  const Strides by_token = {0, 128, 0};
  const Strides by_head = {0, 0, 128};
  EXPECT_EQ(rotation_of(4096, 32, {}, by_token, by_token).step, (Step{0, 0, 8}));
  EXPECT_EQ(rotation_of(4096, 28, {}, by_token, by_token).turns, 7);
  EXPECT_EQ(rotation_of(4096, 11, {}, by_token, by_token).step, (Step{1, 0, 0}));
  EXPECT_EQ(rotation_of(4096, 32, by_head, by_token, by_token).step, (Step{1, 0, 0}));
  EXPECT_EQ(rotation_of(4096, 32, {128, 0, 0}, by_token, by_head).turns, 1);
  EXPECT_EQ(rotation_of(1, 32, {}, by_token, by_token).turns, 1);
}

}  // namespace
}  // namespace foldnorm::plan
