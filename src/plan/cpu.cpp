#include "plan/cpu.h"

#include "plan/geometry.h"

namespace foldnorm::plan {
namespace {

constexpr std::int64_t kEnoughTasks = 64;  // for a large machine's threads

CpuPlan share_out(std::int64_t rows, std::int64_t width) {
  if (rows >= kEnoughTasks || width < 2 * kCpuGrain) return {};
  const std::int64_t pieces = ceil_div(width, kCpuGrain);
  return {.pieces = pieces,
          .partials_bytes = static_cast<std::size_t>(rows * pieces * kStatisticBytes)};
}

// For `tasks` runs of `length` items with `depth` elements each. A piece's sums cost about as much
// as a few of its items.
std::int64_t pieces_of(std::int64_t tasks, std::int64_t length, std::int64_t depth) {
  const std::int64_t most = std::min(length * depth / kCpuGrain, length / 64);
  return std::max<std::int64_t>(std::min(ceil_div(kEnoughTasks, tasks), most), 1);
}

template <class Args>
std::int64_t column_pieces(const Args& args) {
  return pieces_of(args.batches * ceil_div(args.width, kCpuStrip), args.length,
                   std::min(args.width, kCpuStrip));
}

std::int64_t sample_pieces(const OverlapLoss& problem) {
  return pieces_of(problem.samples, problem.positions, problem.classes);
}

// A slab is one sample, unless the partial sums are only for the parameters.
CpuPlan share_images(const ImageNorm& problem) {
  const std::int64_t group = problem.channels / problem.groups;
  // Planes go in layers that stay in L2. Rows of channels are read as far as they can be.
  const std::int64_t wanted =
      is_planar(problem) ? std::min(kCpuGrain / problem.positions, kCpuLayer) : kCpuLayer;
  CpuPlan plan = {
      .slabs = problem.samples,
      .slab_rows = 1,
      .layer = std::clamp<std::int64_t>(wanted / group * group, group, problem.channels)};
  const std::int64_t tasks = problem.samples * ceil_div<std::int64_t>(problem.channels, plan.layer);
  const bool is_too_coarse =
      tasks < kEnoughTasks / 2 && plan.layer * problem.positions > 2 * kCpuGrain;
  plan.is_split = joins_samples(problem) || is_too_coarse;
  if (!plan.is_split) return plan;
  plan.layer = std::min(plan.layer, kCpuLayer);
  const std::int64_t length =
      ceil_div(problem.positions, pieces_of(tasks, problem.positions, plan.layer));
  plan.pieces = ceil_div(problem.positions, length);
  return plan;
}

// Both directions have four doubles for each channel of a part.
std::size_t image_partials_bytes(const CpuPlan& plan, int channels) {
  return plan.slabs * plan.pieces * channels * 4 * sizeof(double);
}

// `pieces` are a sample's strips of positions, and slabs are runs of those.
CpuPlan share_positions(const ChannelNorm& problem) {
  // A strip should stay in L2, and fill whole cache lines.
  const std::int64_t layer =
      std::clamp<std::int64_t>(2 * kCpuGrain / problem.channels / 64 * 64, 64, kCpuLayer);
  CpuPlan plan = {.pieces = ceil_div(problem.positions, layer), .layer = layer};
  plan.slab_rows = ceil_div(problem.samples * plan.pieces, kEnoughTasks);
  plan.slabs = ceil_div(problem.samples * plan.pieces, plan.slab_rows);
  return plan;
}

// Slabs of queries, and pieces of at least `least` targets.
CpuPlan share_pairs(const FingerprintPairs& pairs, std::int64_t least,
                    int most_queries = kCpuMostQueries) {
  const int fitting =
      kCpuQueryBytes / (ceil_div(pairs.bytes, 4) * 4) / kCpuQueryLanes * kCpuQueryLanes;
  CpuPlan plan = {.slab_rows = std::min(fitting, most_queries)};
  plan.slabs = ceil_div(pairs.queries.count, plan.slab_rows);
  plan.pieces =
      std::clamp<std::int64_t>(pairs.targets.count / least, 1,
                               ceil_div(kEnoughTasks, std::max<std::int64_t>(plan.slabs, 1)));
  return plan;
}

// Setting up a slab takes about as long as a few dozen targets.
constexpr std::int64_t kLeastTargets = 1024;

}  // namespace

CpuPlan make_cpu_plan(const RowNormForward& args) { return share_out(args.rows, args.width); }
CpuPlan make_cpu_plan(const TanimotoForward& args) { return share_out(args.rows, args.width); }

CpuPlan make_cpu_plan(const TanimotoBackward& args) {
  return {.pieces = share_out(args.rows, args.width).pieces};
}

CpuPlan make_cpu_plan(const RowNormBackward& args) {
  CpuPlan plan = wants_input_gradient(args) ? share_out(args.rows, args.width) : CpuPlan{};
  if (parameter_gradients(args) == 0) return plan;
  // Fewer rows and the sums' own traffic shows; more and float32 sums lose accuracy.
  plan.slab_rows = std::clamp<std::int64_t>(args.rows / kEnoughTasks, 32, 512);
  plan.slab_rows = std::clamp<std::int64_t>(args.rows, 1, plan.slab_rows);
  plan.slabs = ceil_div(args.rows, plan.slab_rows);
  plan.gradients_with_rows = wants_input_gradient(args) && plan.slabs >= 8;
  plan.gradients_bytes = parameter_gradients(args) * plan.slabs * args.width * sizeof(float);
  return plan;
}

CpuPlan make_cpu_plan(const ColumnTanimotoForward& args) {
  const std::int64_t pieces = column_pieces(args);
  if (pieces == 1) return {};
  return {.pieces = pieces,
          .partials_bytes =
              static_cast<std::size_t>(args.batches * args.width * pieces * kStatisticBytes)};
}

CpuPlan make_cpu_plan(const ColumnTanimotoBackward& args) {
  return {.pieces = column_pieces(args)};
}
CpuPlan make_cpu_plan(const PairwiseTanimoto& /*args*/) { return {}; }

CpuPlan make_cpu_plan(const OverlapLossForward& args) {
  const OverlapLoss& problem = args.problem;
  const std::int64_t pieces = sample_pieces(problem);
  return {.pieces = pieces,
          .partials_bytes = static_cast<std::size_t>(problem.samples * problem.classes * pieces *
                                                     kStatisticBytes)};
}

CpuPlan make_cpu_plan(const OverlapLossBackward& args) {
  return {.pieces = sample_pieces(args.problem)};
}

CpuPlan make_cpu_plan(const ImageNormForward& args) {
  CpuPlan plan = share_images(args.problem);
  if (plan.is_split && has_statistics(args.problem))
    plan.partials_bytes = image_partials_bytes(plan, args.problem.channels);
  return plan;
}

CpuPlan make_cpu_plan(const ImageNormBackward& args) {
  const ImageNorm& problem = args.problem;
  CpuPlan plan = share_images(problem);
  if (!plan.is_split) {
    // A channel's partial sums cost about as much as 50 of its positions.
    plan.slab_rows = std::max(ceil_div(problem.samples, kEnoughTasks),
                              std::min(ceil_div(problem.samples, 4), 256 / problem.positions));
    plan.slabs = ceil_div(problem.samples, plan.slab_rows);
    if (!wants_parameter_gradients(args)) return plan;
  }
  plan.partials_bytes = image_partials_bytes(plan, problem.channels);
  // The merged sums of each channel, and then of each group.
  plan.gradients_bytes =
      (problem.channels + (plan.is_split ? problem.samples * problem.groups : 0)) * kStatisticBytes;
  return plan;
}

CpuPlan make_cpu_plan(const ChannelNormForward& args) { return share_positions(args.problem); }

CpuPlan make_cpu_plan(const ChannelNormBackward& args) {
  CpuPlan plan = share_positions(args.problem);
  if (args.grad_weight.data != nullptr || args.grad_bias.data != nullptr)
    plan.partials_bytes = plan.slabs * args.problem.channels * 2 * sizeof(double);
  return plan;
}

// Few queries, since each is a stream of stores.
CpuPlan make_cpu_plan(const FingerprintScores& args) {
  return share_pairs(args.pairs, kLeastTargets, kCpuQueryLanes);
}

CpuPlan make_cpu_plan(const FingerprintsWithin& args) {
  return share_pairs(args.pairs, kLeastTargets);
}

// Each piece finds its own k best, and rules little out until it has seen many times that many.
CpuPlan make_cpu_plan(const FingerprintTopK& args) {
  CpuPlan plan = share_pairs(args.pairs, std::max(8 * kLeastTargets, 256 * args.k));
  if (plan.pieces > 1)
    plan.partials_bytes = args.pairs.queries.count * plan.pieces * args.k * sizeof(std::uint64_t);
  return plan;
}

std::string describe(const CpuPlan& plan) {
  return "cpu pieces=" + std::to_string(plan.pieces) + " slabs=" + std::to_string(plan.slabs);
}

}  // namespace foldnorm::plan
