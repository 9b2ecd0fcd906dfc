// The numbers that share out and cut the rows are PyTorch's, from ATen/native/cuda/Reduce.cuh.
// They set the order of the additions, and may not be tuned.
#include "tanimoto/plan/exact.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "tanimoto/plan/forced.h"

namespace foldnorm::plan {
namespace {

constexpr unsigned kLeastWidthForVectors = 128;
constexpr unsigned kFewForThread = 16;
constexpr unsigned kManyForThread = 256;

ExactPart share_out(ExactPart part, const Card& card) {
  constexpr unsigned kThreads = kMaxExactThreads;
  part.in_vectors = part.width >= kLeastWidthForVectors;
  const unsigned across = std::bit_floor(part.width / (part.in_vectors ? kExactVector : 1));
  const unsigned height =
      std::min(std::bit_floor(part.rows), kThreads / std::min<unsigned>(across, kWarp));
  part.lanes = std::min(across, kThreads / height);
  if (ceil_div(part.width, part.lanes) < std::min(height * kFewForThread, kManyForThread))
    return part;  // each line has a row of its own

  part.lines = height;
  const unsigned for_thread = ceil_div(part.width, part.lanes * height);
  const unsigned resident = card.sms * (card.resident_threads / (part.lanes * height));
  if (for_thread >= kManyForThread && part.rows <= resident) {
    part.blocks = std::clamp(ceil_div(resident, part.rows), ceil_div(for_thread, kManyForThread),
                             ceil_div(for_thread, kFewForThread));
  }
  return part;
}

// A matrix whose byte offsets need more than 31 bits is halved: its rows while it has several.
void cut(std::int64_t first_row, std::int64_t rows, std::int64_t first_column, std::int64_t width,
         const Card& card, std::vector<ExactPart>& parts) {
  if ((rows * width - 1) * std::int64_t{sizeof(float)} < std::numeric_limits<std::int32_t>::max()) {
    parts.push_back(share_out(
        {first_row, first_column, static_cast<unsigned>(rows), static_cast<unsigned>(width)},
        card));
  } else if (rows > 1) {
    cut(first_row, rows / 2, first_column, width, card, parts);
    cut(first_row + rows / 2, rows - rows / 2, first_column, width, card, parts);
  } else {
    cut(first_row, 1, first_column, width / 2, card, parts);
    cut(first_row, 1, first_column + width / 2, width - width / 2, card, parts);
  }
}

}  // namespace

ExactPlan make_plan(const ExactTanimotoForward& args, const Card& card,
                    const TanimotoForced& forced) {
  ExactPlan plan = {.block_threads = forced.block_threads.value_or(128),
                    .overlaps_launches = card.overlaps_launches};
  require(std::has_single_bit<unsigned>(plan.block_threads) && plan.block_threads >= kWarp &&
              plan.block_threads <= kMaxExactThreads,
          "an exact block is a power of two of warps");
  cut(0, args.problem.rows, 0, args.problem.width, card, plan.parts);
  for (const ExactPart& part : plan.parts) {
    if (part.lines_in_row() == 1) continue;
    plan.partials_bytes = std::max(
        plan.partials_bytes, (1 + std::size_t{part.rows} * part.lines_in_row()) * kStatisticBytes);
  }

  const ExactPart& part = plan.parts.front();
  const unsigned vectors = ceil_div(part.width, kExactVector * part.lanes * part.lines_in_row());
  // Two leave room for more threads, which is 2% quicker unless each has many vectors to go.
  const unsigned many = args.problem.x.dtype == DType::float32 ? 8 : 3;
  const int in_flight = forced.packs.value_or(vectors == 1 ? 1 : vectors < many ? 2 : 4);
  const auto* variant = std::ranges::find(kExactVectors, in_flight);
  require(variant != kExactVectors.end(), "no kernel has that many packs in flight");
  plan.variant = static_cast<int>(variant - kExactVectors.begin());
  return plan;
}

std::string describe(const ExactPlan& plan) {
  const ExactPart& part = plan.parts.front();
  return "exact packs=" + std::to_string(kExactVectors[plan.variant]) +
         " block_threads=" + std::to_string(plan.block_threads) +
         " lanes=" + std::to_string(part.lanes) + " lines=" + std::to_string(part.lines) +
         " blocks=" + std::to_string(part.blocks) + " parts=" + std::to_string(plan.parts.size());
}

}  // namespace foldnorm::plan
