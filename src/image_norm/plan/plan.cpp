#include "image_norm/plan/plan.h"

#include "image_norm/plan/cuts.h"
#include "image_norm/plan/forced.h"
#include "image_norm/plan/group_rows.h"
#include "image_norm/sides.h"

namespace foldnorm::plan {
namespace {

// Beyond this, a block's walk through single elements takes longer than a second launch.
constexpr std::int64_t kSmallGroupElements = 512;
constexpr int kMaxSmallElements = 1 << 14;  // if forced
constexpr int kMaxSmallInstances = 1024;    // their table stays within the default shared memory

std::optional<SmallImage> small_image(const ImageNorm& problem, const Card& card,
                                      const ImageForced& forced) {
  if (is_batch_norm(problem) || has_sides(problem)) return std::nullopt;
  const int channels = problem.channels / problem.groups;
  const std::int64_t instances = problem.samples * channels;
  const std::int64_t elements = instances * problem.positions;
  const bool pays = elements * ceil_div(problem.groups, card.sms) <= kSmallGroupElements;
  if (!forced.small.value_or(pays && forced.leaves_all_free() ? 1 : 0)) return std::nullopt;
  if (instances > kMaxSmallInstances || elements > kMaxSmallElements) return std::nullopt;
  const int threads =
      static_cast<int>(std::min<std::int64_t>(round_up(elements, kWarp), kMaxImageThreads));
  return SmallImage{threads, Segments::of(instances, problem.positions, 1, threads),
                    Segments::of(problem.samples, channels, 1, threads),
                    Segments::of(channels, problem.samples, 1, threads)};
}

// The passes of a backward plan. `args` are past the residual, whose pass is `first`.
ImagePlan backward_passes(const ImageNormBackward& args, const std::optional<ImagePass>& first,
                          const Card& card, const ImageForced& forced) {
  const ImageNorm& problem = args.problem;
  const ImageTraffic traffic = {problem, args.grad_output, as_const(args.grad_input),
                                args.output_or_residual};
  const bool maps = args.grad_input.data != nullptr;
  const bool for_parameters = wants_parameter_gradients(args);
  ImagePlan plan = {.first = first, .overlaps_launches = card.overlaps_launches};
  if (!first && (for_parameters || !is_frozen(problem))) {
    // Sides have their sums for each sample, and a block joins its groups only if it maps them.
    if (maps || !has_sides(problem))
      plan.first = whole_pass(traffic, for_parameters && !has_sides(problem), card, forced);
    if (plan.first) return plan;
    plan.first = split_pass(traffic, Step::fold, card, forced);
  }
  if (maps) plan.map = split_pass(traffic, Step::map, card, forced);
  return plan;
}

}  // namespace

ImagePlan make_plan(const ImageNormForward& args, const Card& card, const ImageForced& forced) {
  const ImageNorm& problem = args.problem;
  const ImageTraffic traffic = {problem, {}, as_const(args.output)};
  const auto map = [&] {
    return split_pass({problem, {}, traffic.result, args.residual}, Step::map, card, forced);
  };
  if (!has_statistics(problem)) return {.map = map()};
  if (is_frozen(problem)) return {.map = map(), .overlaps_launches = card.overlaps_launches};
  if (joins_samples(problem)) {
    if (const auto small = small_image(problem, card, forced))
      return {.small = small, .overlaps_caller = card.overlaps_launches};
  }
  if (args.residual.data == nullptr) {
    if (const auto rows = plan_group_rows(args, card, forced))
      return {.rows = rows, .overlaps_caller = card.overlaps_launches};
    if (const auto whole = whole_pass(traffic, false, card, forced))
      return {.first = whole, .overlaps_caller = card.overlaps_launches};
  }

  const ImagePass fold = split_pass(traffic, Step::fold, card, forced);
  const std::int64_t pieces = fold.tiling.pieces;
  const int segments = fold.tiling.layers * fold.tiling.by_group.count;
  return {.first = fold,
          .merge = {is_batch_norm(problem) ? MergeJob{}
                                           : merge_job(problem.samples, problem.groups, pieces,
                                                       segments / problem.groups),
                    joins_samples(problem) ? merge_job(1, segments, problem.samples * pieces, 1)
                                           : MergeJob{}},
          .map = map(),
          .overlaps_launches = card.overlaps_launches,
          .partials_bytes =
              static_cast<std::size_t>(problem.samples * pieces * segments * kStatisticBytes)};
}

ImagePlan make_plan(const ImageNormBackward& args, const Card& card, const ImageForced& forced) {
  const ImageNorm& problem = args.problem;
  const bool for_parameters = wants_parameter_gradients(args);
  std::optional<ImagePass> of_residual;
  if (args.grad_residual.data != nullptr) {
    of_residual = split_pass(
        {problem, args.grad_output, as_const(args.grad_residual), args.output_or_residual},
        Step::fold, card, forced);
  } else if (for_parameters || joins_samples(problem)) {
    if (const auto small = small_image(problem, card, forced))
      return {.small = small, .overlaps_caller = card.overlaps_launches};
  }
  ImagePlan plan = backward_passes(past_residual(args), of_residual, card, forced);
  if (!plan.first) return plan;
  const ImageTiling& tiling = plan.first->tiling;
  const bool is_whole = tiling.step == Step::whole;
  if (is_whole && !for_parameters) return plan;

  const std::int64_t depth = ceil_div(problem.samples, tiling.turns) * tiling.pieces;
  plan.partials_bytes = depth * problem.channels * kStatisticBytes;
  if (wants_pull(args) && (!is_whole || args.grad_input_bias.data != nullptr)) {
    plan.totals_bytes =
        ((is_batch_norm(problem) ? 0 : problem.samples * problem.groups) + problem.channels) *
        kStatisticBytes;
  }
  const bool pulls_later = !is_whole && wants_pull(args);
  const MergeJob of_channels = merge_job(1, problem.channels, depth, 1, has_sides(problem));
  plan.merge = {pulls_later && !is_batch_norm(problem)
                    ? merge_job(problem.samples, problem.groups, tiling.pieces,
                                problem.channels / problem.groups, has_sides(problem))
                    : MergeJob{},
                (for_parameters && !has_sides(problem)) || (pulls_later && joins_samples(problem))
                    ? of_channels
                    : MergeJob{}};
  if (has_sides(problem) && for_parameters) {
    plan.merge_sides = {wants_gradients_for_each_sample(args)
                            ? merge_job(problem.samples, problem.channels, tiling.pieces, 1, true)
                            : MergeJob{},
                        of_channels};
  }
  return plan;
}

std::string describe(const ImagePlan& plan) {
  const auto word = [](const char* name, std::int64_t value) {
    return std::string(" ").append(name).append("=").append(std::to_string(value));
  };
  if (plan.small) return "image small=1" + word("threads", plan.small->threads);
  if (plan.rows) return "image rows=1 " + describe(plan.rows->geometry);
  const ImagePass& pass = plan.first ? *plan.first : plan.map.value();
  const ImageTiling& tiling = pass.tiling;
  const Grain grain = kGrains[pass.grain];
  std::string text = "image" + word("grain", grain.channels) + "x" +
                     std::to_string(grain.positions) + word("register_tile", pass.holds ? 1 : 0) +
                     word("split", tiling.step == Step::whole ? 0 : 1) +
                     word("channels", tiling.channels) + word("threads", pass.threads) +
                     word("positions", tiling.tile_positions) + word("pieces", tiling.pieces);
  if (pass.streams || (plan.map && plan.map->streams)) text += " residual";
  if (!pass.holds && !pass.streams)
    text += word("tiles", tiling.piece_tiles) + word("stages", tiling.stages) +
            word("turns", tiling.turns);
  if (plan.map) {
    text += word("register_map", plan.map->holds ? 1 : 0) + word("map_threads", plan.map->threads) +
            word("map_pieces", plan.map->tiling.pieces);
  }
  if (!plan.overlaps_caller) text += " overlap=0";
  const int room = (plan.map ? *plan.map : pass).tiling.rooms.result;
  if (room == ImageRooms::kUnstaged) return text + " result=direct";
  return text + (room == ImageRooms::kInPlace ? " result=in-place" : " result=staged");
}

}  // namespace foldnorm::plan
