#include "tanimoto/exact.h"

#include <map>
#include <mutex>

#include "foldnorm/tanimoto.h"
#include "tanimoto/composite.h"

namespace foldnorm::binding {
namespace {

ExactTanimotoForward exact_arguments(const Tensor& x, const Tensor& y, std::int64_t dims,
                                     double eps, const Tensor& similarity, const Tensor& sums) {
  const Matrix matrix(x, dims);
  return {{.rows = matrix.rows,
           .width = matrix.width,
           .x = {x.const_data_ptr(), dtype_of(x), matrix.width},
           .y = {y.const_data_ptr(), dtype_of(y), matrix.width},
           .eps = static_cast<float>(eps),
           .similarity = floats_of(similarity),
           .sums = floats_of(sums),
           .sums_apart = matrix.rows}};
}

// Compares with the running PyTorch on both sides of each threshold in its order. The terms are
// irregular and cancel, so another order gives other bits. It uses no random generator.
bool order_matches_pytorch(const Tensor& beside) {
  constexpr std::pair<std::int64_t, std::int64_t> kShapes[] = {
      {64, 13},  {7, 127},  {33, 127},    {33, 128},    {5, 1001},    {17, 8160},   {17, 8161},
      {3, 8161}, {1, 7680}, {1, 300'003}, {16, 130560}, {16, 130561}, {34, 139'267}};
  constexpr std::int64_t kShift = 4;  // from x to y
  const auto [most_rows, most_width] = std::end(kShapes)[-1];
  const Tensor data =
      at::arange(most_rows * most_width + kShift, beside.options().dtype(at::kFloat))
          .square_()
          .sin_();
  Tensors ours;
  Tensors theirs;
  for (const auto& [rows, width] : kShapes) {
    const Tensor x = data.narrow(0, 0, rows * width).view({rows, width});
    const Tensor y = data.narrow(0, kShift, rows * width).view({rows, width});
    const Tensor sums = allocate({3, rows}, x, at::kFloat);
    run_with_workspace(x, exact_arguments(x, y, 1, 0, {}, sums), context_for(x));
    ours.push_back(sums[0]);
    theirs.push_back((x * y).sum(1));
  }
  return at::equal(at::cat(ours), at::cat(theirs));
}

// Null if the fused pass serves.
const char* obstacle_to_fusing(const Tensor& x, const Tensor& y, at::IntArrayRef dims) {
  if (!x.is_cuda()) return "the tensors are not on a CUDA device";
  if (x.scalar_type() == at::kDouble) return "the tensors are float64";
  if (x.sizes() != y.sizes()) return "the tensors broadcast";
  if (x.numel() == 0) return "the tensors are empty";
  if (!x.is_contiguous() || !y.is_contiguous()) return "a tensor is not contiguous";
  if (dims.front() != x.dim() - std::ssize(dims)) return "the summed dimensions are not the last";

  static std::mutex checking;
  static std::map<c10::DeviceIndex, bool> matches;
  const std::lock_guard lock(checking);
  auto verdict = matches.find(x.get_device());
  if (verdict == matches.end()) {
    if (is_capturing(context_for(x)))
      return "the order cannot be checked while a graph is captured";
    verdict = matches.emplace(x.get_device(), order_matches_pytorch(x)).first;
  }
  return verdict->second ? nullptr : "this PyTorch sums in another order";
}

}  // namespace

void exact_tanimoto(const Tensor& x, const Tensor& y, at::IntArrayRef dims, double eps,
                    const Tensor& similarity, const Tensor& sums) {
  if (const char* obstacle = obstacle_to_fusing(x, y, dims)) {
    log_eager_expression(obstacle);
    const TanimotoSums eager(x, y, dims);
    if (similarity.defined()) similarity.copy_(eager.eager_similarity(eps));
    if (sums.defined()) sums.copy_(eager.stacked());
    return;
  }
  run_beside(x, exact_arguments(x, y, std::ssize(dims), eps, similarity, sums), Direction::forward);
}

}  // namespace foldnorm::binding
