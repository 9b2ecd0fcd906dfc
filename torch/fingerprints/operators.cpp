// The fingerprint searches on one device. Python slices, streams and merges.
#include "foldnorm/fingerprints.h"

#include <torch/library.h>

#include "common/routing.h"

namespace foldnorm::binding {
namespace {

using Weights = std::optional<at::ArrayRef<double>>;  // none: Tanimoto's

// The problem, and the tensors that it points into.
class PairsOfRows {
 public:
  PairsOfRows(const Tensor& queries, const Tensor& targets, double empty, std::int64_t first_own,
              Weights weights)
      : queries_(with_adjacent_bytes(queries)),
        targets_(with_adjacent_bytes(targets)),
        pairs_{static_cast<int>(queries.size(1)),
               rows_of(queries_),
               rows_of(targets_),
               empty,
               first_own,
               weights_of(weights)} {}

  const FingerprintPairs& operator*() const { return pairs_; }

 private:
  static Tensor with_adjacent_bytes(const Tensor& packed) {
    return packed.stride(1) == 1 && packed.stride(0) >= packed.size(1) ? packed
                                                                       : packed.contiguous();
  }

  static BitWeights weights_of(Weights weights) {
    if (!weights) return {};
    TORCH_CHECK(weights->size() == 3, "foldnorm: there are ", weights->size(),
                " weights, but must be 3");
    return {(*weights)[0], (*weights)[1], (*weights)[2]};
  }

  static Fingerprints rows_of(const Tensor& packed) {
    return {packed.const_data_ptr(), packed.size(0), packed.stride(0)};
  }

  Tensor queries_;
  Tensor targets_;
  FingerprintPairs pairs_;
};

void check_packed(const Tensor& queries, const Tensor& targets) {
  check_dense("queries", queries);
  check_dense("targets", targets);
  check_same_device("queries", queries, "targets", targets);
  TORCH_CHECK(has_kernels(queries.device()),
              "foldnorm: fingerprints must be on the CPU or a CUDA device, got ", queries.device());
  TORCH_CHECK(
      queries.scalar_type() == at::kByte && targets.scalar_type() == at::kByte &&
          queries.dim() == 2 && targets.dim() == 2 && queries.sym_size(1) == targets.sym_size(1) &&
          queries.sym_size(1) <= kMaxFingerprintBytes,
      "foldnorm: fingerprints must be uint8 matrices of one width, at most ", kMaxFingerprintBytes);
}

Tensor fingerprint_scores(const Tensor& queries, const Tensor& targets, double empty,
                          Weights weights) {
  check_packed(queries, targets);
  Tensor scores = allocate({queries.sym_size(0), targets.sym_size(0)}, queries, at::kFloat);
  if (!queries.is_meta()) {
    const PairsOfRows pairs(queries, targets, empty, -1, weights);
    run_beside(queries, FingerprintScores{*pairs, floats_of(scores)}, Direction::forward);
  }
  return scores;
}

std::tuple<Tensor, Tensor> fingerprint_top_k(
    const Tensor& queries, const Tensor& targets,
    c10::SymInt k,  // NOLINT(performance-unnecessary-value-param): the schema's
    double empty, std::int64_t first_own, Weights weights) {
  check_packed(queries, targets);
  const Tensor scores = allocate({queries.sym_size(0), k}, queries, at::kFloat);
  const Tensor indices = allocate({queries.sym_size(0), k}, queries, at::kLong);
  if (!queries.is_meta()) {
    const PairsOfRows pairs(queries, targets, empty, first_own, weights);
    run_beside(queries,
               FingerprintTopK{*pairs, k.expect_int(), floats_of(scores),
                               indices.mutable_data_ptr<std::int64_t>()},
               Direction::forward);
  }
  return {scores, indices};
}

std::tuple<Tensor, Tensor, Tensor> fingerprints_within(const Tensor& queries, const Tensor& targets,
                                                       double threshold, std::int64_t capacity,
                                                       double empty, std::int64_t first_own,
                                                       Weights weights) {
  check_packed(queries, targets);
  const Tensor found = allocate({capacity}, queries, at::kLong);
  const Tensor scores = allocate({capacity}, queries, at::kFloat);
  const Tensor count = allocate({}, queries, at::kLong);
  if (!queries.is_meta()) {
    const PairsOfRows pairs(queries, targets, empty, first_own, weights);
    run_beside(
        queries,
        FingerprintsWithin{*pairs, threshold, capacity, found.mutable_data_ptr<std::int64_t>(),
                           floats_of(scores), count.mutable_data_ptr<std::int64_t>()},
        Direction::forward);
  }
  return {found, scores, count};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(library,
                  "fingerprint_scores(Tensor queries, Tensor targets, float empty, float[]? "
                  "weights=None) -> Tensor");
  define_operator(library,
                  "fingerprint_top_k(Tensor queries, Tensor targets, SymInt k, float empty, int "
                  "first_own, float[]? weights=None) -> "
                  "(Tensor, Tensor)");
  define_operator(
      library,
      "_fingerprints_within(Tensor queries, Tensor targets, float threshold, int capacity, float "
      "empty, int first_own, float[]? weights=None) -> (Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("fingerprint_scores", fingerprint_scores);
  library.impl("fingerprint_top_k", fingerprint_top_k);
  library.impl("_fingerprints_within", fingerprints_within);
}

}  // namespace foldnorm::binding
