// How Tanimoto similarity is shared out on the CPU.
#include "common/plan/cpu.h"
#include "common/plan/geometry.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm::plan {
namespace {

template <class Args>
std::int64_t column_pieces(const Args& args) {
  return cpu_pieces(args.batches * ceil_div(args.width, kCpuStrip), args.length,
                    std::min(args.width, kCpuStrip));
}

}  // namespace

template <>
CpuPlan make_cpu_plan(const TanimotoForward& args) {
  return share_rows(args.rows, args.width);
}

template <>
CpuPlan make_cpu_plan(const TanimotoBackward& args) {
  return {.pieces = share_rows(args.rows, args.width).pieces};
}

template <>
CpuPlan make_cpu_plan(const ColumnTanimotoForward& args) {
  const std::int64_t pieces = column_pieces(args);
  if (pieces == 1) return {};
  return {.pieces = pieces,
          .partials_bytes =
              static_cast<std::size_t>(args.batches * args.width * pieces * kStatisticBytes)};
}

template <>
CpuPlan make_cpu_plan(const ColumnTanimotoBackward& args) {
  return {.pieces = column_pieces(args)};
}

template <>
CpuPlan make_cpu_plan(const PairwiseTanimoto& /*args*/) {
  return {};
}

}  // namespace foldnorm::plan
