// Tanimoto similarity: (Σxy + eps) / (Σx² + Σy² − Σxy + eps).
#pragma once

#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm {

// Between matching rows of two matrices of one dtype. At least one result is needed.
struct TanimotoForward {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  ConstRows x = {};
  ConstRows y = {};
  float eps = 1e-6F;
  float* similarity = nullptr;  // one a row
  float* sums = nullptr;        // Σxy, Σx², Σy² of each row in turn; the backward pass needs them
  std::int64_t sums_apart = 0;  // if not 0, the three are arrays that start this many floats apart
};

struct TanimotoBackward {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  ConstRows x = {};
  ConstRows y = {};
  float eps = 1e-6F;
  const float* sums = nullptr;
  const float* grad_similarity = nullptr;
  std::int64_t grad_similarity_stride = 1;
  Rows grad_x = {};  // optional
  Rows grad_y = {};  // optional
  std::int64_t sums_apart = 0;
  // The gradient of the sums, laid out like them. It takes the place of sums and grad_similarity.
  const float* grad_sums = nullptr;
};

// TanimotoForward with the bits that PyTorch 2.11 gets on the same card from three sums of
// products, after conversion to float32. For CUDA only.
struct ExactTanimotoForward {
  TanimotoForward problem;
};

// TanimotoBackward where x is one row with a stride of 0. In place of grad_x it gives that row's
// gradient, summed over all rows. Rows are not in groups. For CUDA only.
struct QueryTanimotoBackward {
  TanimotoBackward problem;
  Vector grad_query = {};
};

// Between matching columns of `batches` matrices, each `length` by `width`. There is a result for
// each batch and column, in that order. `x` has the dtype of `y`, or may be float32 if it repeats
// across the width.
struct ColumnTanimotoForward {
  std::int64_t batches = 1;
  std::int64_t length = 0;
  std::int64_t width = 0;
  ConstVolume x = {};
  ConstVolume y = {};
  float eps = 1e-6F;
  float* similarity = nullptr;
  float* sums = nullptr;
  std::int64_t sums_apart = 0;
};

// All four arrays have one dtype.
struct ColumnTanimotoBackward {
  std::int64_t batches = 1;
  std::int64_t length = 0;
  std::int64_t width = 0;
  ConstVolume x = {};
  ConstVolume y = {};
  float eps = 1e-6F;
  const float* sums = nullptr;
  const float* grad_similarity = nullptr;
  std::int64_t grad_similarity_stride = 1;
  Volume grad_x = {};
  Volume grad_y = {};
  std::int64_t sums_apart = 0;
  const float* grad_sums = nullptr;
  bool sums_are_own = false;  // of these columns alone, so that short ones may be summed anew
};

// Turns the products of every x with every y into their similarities, in place. All is contiguous.
struct PairwiseTanimoto {
  std::int64_t batches = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  const float* x_squares = nullptr;  // [batch][row]
  const float* y_squares = nullptr;  // [batch][column]
  float eps = 1e-6F;
  float* products = nullptr;  // [batch][row][column]
};

FOLDNORM_DECLARE_OPERATOR(TanimotoForward);
FOLDNORM_DECLARE_OPERATOR(TanimotoBackward);
FOLDNORM_DECLARE_OPERATOR(ExactTanimotoForward);
FOLDNORM_DECLARE_OPERATOR(QueryTanimotoBackward);
FOLDNORM_DECLARE_OPERATOR(ColumnTanimotoForward);
FOLDNORM_DECLARE_OPERATOR(ColumnTanimotoBackward);
FOLDNORM_DECLARE_OPERATOR(PairwiseTanimoto);

}  // namespace foldnorm
