// Tanimoto similarity between matching rows of two matrices of one dtype.
#pragma once

#include <string>

#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm {

// similarity = (Σxy + eps) / (Σx² + Σy² − Σxy + eps)
struct TanimotoForward {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  ConstRows x = {};
  ConstRows y = {};
  float eps = 1e-6F;
  float* similarity = nullptr;  // one a row
  float* sums = nullptr;  // optional, for the backward pass: Σxy, Σx², Σy² of each row in turn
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
};

FOLDNORM_API std::size_t workspace_bytes(const TanimotoForward& args, const Context& context);
FOLDNORM_API void run(const TanimotoForward& args, const Context& context,
                      Workspace workspace = {});
FOLDNORM_API std::string describe(const TanimotoForward& args, const Context& context);

FOLDNORM_API std::size_t workspace_bytes(const TanimotoBackward& args, const Context& context);
FOLDNORM_API void run(const TanimotoBackward& args, const Context& context,
                      Workspace workspace = {});
FOLDNORM_API std::string describe(const TanimotoBackward& args, const Context& context);

}  // namespace foldnorm
