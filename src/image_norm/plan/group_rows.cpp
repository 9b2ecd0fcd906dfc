// The figures beside the constants are from an H100.
#include "image_norm/plan/group_rows.h"

#include <algorithm>
#include <bit>

#include "image_norm/plan/forced.h"
#include "image_norm/plan/layers.h"

namespace foldnorm::plan {
namespace {

// Small blocks spread evenly over the card: up to 10% quicker than twice the threads.
constexpr int kThreads = 128;
// For each SM: about what it holds at once.
constexpr std::int64_t kMostPacks = 4096;
// GroupNorm in 16 bits is bound by instructions, and is still 8% quicker this way at that load.
constexpr std::int64_t kMostPacksOfHalves = 20480;
// Smaller groups are better off side by side in a block.
constexpr std::int64_t kLeastGroupPacks = 128;

bool is_dense_in_packs(const ConstVolume& volume, const ImageNorm& problem) {
  return volume.dtype == problem.input.dtype && volume.strides[2] == 1 &&
         (problem.channels == 1 || volume.strides[1] == problem.positions) &&
         (problem.samples == 1 || volume.strides[0] == problem.channels * problem.positions) &&
         starts_aligned(ConstRows{volume.data, volume.dtype, problem.positions});
}

std::optional<DType> dtype_of_parameters(const ImageNorm& problem) {
  for (const DType dtype : {problem.input.dtype, DType::float32}) {
    const auto fits = [&](const ConstVector& each) {
      return each.data == nullptr || each.dtype == dtype;
    };
    if (fits(problem.weight) && fits(problem.bias) && fits(problem.v)) return dtype;
  }
  return std::nullopt;
}

}  // namespace

std::optional<GroupRows> plan_group_rows(const ImageNormForward& args, const Card& card,
                                         const ImageForced& forced) {
  const ImageNorm& problem = args.problem;
  const auto parameters = dtype_of_parameters(problem);
  if (has_batch_statistics(problem.formula) || is_batch_norm(problem) || has_sides(problem) ||
      !parameters || !is_dense_in_packs(problem.input, problem) ||
      !is_dense_in_packs(as_const(args.output), problem)) {
    return std::nullopt;
  }
  const int channels = problem.channels / problem.groups;
  const std::int64_t groups = problem.samples * problem.groups;
  const std::int64_t packs = channels * problem.positions / pack_elements(problem.input.dtype);
  const bool is_of_halves =
      problem.formula == ImageFormula::group_norm && size_of(problem.input.dtype) == 2;
  const bool pays = packs >= kLeastGroupPacks &&
                    groups * packs <= (is_of_halves ? kMostPacksOfHalves : kMostPacks) * card.sms;
  const int most_pieces = std::min(card.max_cluster, kPortableCluster);
  if (forced.rows.value_or(pays && forced.leaves_all_free() ? 1 : 0) == 0 || packs < kWarp ||
      packs > std::int64_t{most_pieces} * kMaxGroupRowThreads * kGroupRowPacks) {
    return std::nullopt;
  }

  const auto wanted = std::bit_ceil<unsigned>(ceil_div(packs, kThreads * kGroupRowPacks));
  const int pieces = forced.pieces.value_or(std::min(static_cast<int>(wanted), most_pieces));
  const int most_packs = std::min(forced.packs.value_or(kGroupRowPacks), kGroupRowPacks);
  const int threads =
      team_of(std::max<std::int64_t>(ceil_div(ceil_div(packs, pieces), most_packs), kWarp));
  Geometry geometry = {.packs = static_cast<int>(ceil_div(packs, pieces * threads)),
                       .threads = threads,
                       .row_blocks = groups};
  geometry.pieces = geometry.cluster = static_cast<int>(ceil_div(packs, geometry.packs * threads));
  check(geometry, kMaxGroupRowThreads, card);
  return GroupRows{geometry,
                   static_cast<int>(channels * problem.positions),
                   channels,
                   *parameters,
                   Divisor(problem.positions),
                   Divisor(problem.groups)};
}

}  // namespace foldnorm::plan
