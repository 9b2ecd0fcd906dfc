// A user's formula as an Op of row_pairs.cuh, and as plain loops for the CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/statistics.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm {

template <class Formula>
struct FormulaOp {
  using Totals = typename Formula::Totals;
  template <class = float>
  using Statistic = Totals;
  static constexpr int kSums = sizeof(Totals) / sizeof(float);
  static_assert(kSums <= 4, "a statistic is moved in one 16-byte access");

  struct Results {
    float eps;
    float* similarity;
    Totals* sums;

    FOLDNORM_INLINE void operator()(std::int64_t row, const Totals& total) const {
      if (similarity != nullptr) similarity[row] = Formula::result(total, eps);
      if (sums != nullptr) sums[row] = total;
    }
  };

  struct Slopes {
    Totals of_sums;

    [[nodiscard]] FOLDNORM_INLINE float by_x(float x, float y) const {
      return Formula::by_x(of_sums, x, y);
    }
    [[nodiscard]] FOLDNORM_INLINE float by_y(float x, float y) const {
      return Formula::by_y(of_sums, x, y);
    }
  };

  static FOLDNORM_INLINE void add(Totals& sums, float x, float y) {
    sums = merge(sums, Formula::terms(x, y));
  }

  static FOLDNORM_INLINE Results results(const TanimotoForward& args) {
    return {args.eps, args.similarity, reinterpret_cast<Totals*>(args.sums)};
  }

  static FOLDNORM_INLINE Slopes slopes(const TanimotoBackward& args, std::int64_t row) {
    const float grad = args.grad_similarity[row * args.grad_similarity_stride];
    Totals of_sums = Formula::by_sums(reinterpret_cast<const Totals*>(args.sums)[row], args.eps);
    for (float& each : of_sums.value) each *= grad;
    return {of_sums};
  }
};

inline float read_plainly(const ConstRows& rows, std::int64_t row, std::int64_t column) {
  const void* at = address(rows, row, column);
  if (rows.dtype == DType::float16) return __half2float(*static_cast<const __half*>(at));
  if (rows.dtype == DType::bfloat16)
    return __bfloat162float(*static_cast<const __nv_bfloat16*>(at));
  return *static_cast<const float*>(at);
}

inline void write_plainly(const Rows& rows, std::int64_t row, std::int64_t column, float value) {
  if (rows.data == nullptr) return;
  void* at = address(rows, row, column);
  if (rows.dtype == DType::float16) {
    *static_cast<__half*>(at) = __float2half(value);
  } else if (rows.dtype == DType::bfloat16) {
    *static_cast<__nv_bfloat16*>(at) = __float2bfloat16(value);
  } else {
    *static_cast<float*>(at) = value;
  }
}

template <class Op>
void run_row_plainly(const TanimotoForward& args, std::int64_t row) {
  double wide[Op::kSums] = {};
  for (std::int64_t i = 0; i < args.width; ++i) {
    typename Op::Totals terms = {};
    Op::add(terms, read_plainly(args.x, row, i), read_plainly(args.y, row, i));
    for (int sum = 0; sum < Op::kSums; ++sum) wide[sum] += terms[sum];
  }
  typename Op::Totals total = {};
  for (int sum = 0; sum < Op::kSums; ++sum) total.value[sum] = static_cast<float>(wide[sum]);
  Op::results(args)(row, total);
}

template <class Op>
void run_row_plainly(const TanimotoBackward& args, std::int64_t row) {
  for (std::int64_t i = 0; i < args.width; ++i) {
    const auto slopes = Op::slopes(args, row);
    const float x = read_plainly(args.x, row, i);
    const float y = read_plainly(args.y, row, i);
    write_plainly(args.grad_x, row, i, slopes.by_x(x, y));
    write_plainly(args.grad_y, row, i, slopes.by_y(x, y));
  }
}

// On a CUDA device, it is reached only if there is nothing to do.
template <class Op, class Args>
void run_plainly(const Args& args, const Context& context) {
  if (context.cuda_device >= 0) return;
  const auto some = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) run_row_plainly<Op>(args, row);
  };
  if (context.parallel_for == nullptr) return some(0, args.rows);
  context.parallel_for(args.rows, some);
}

}  // namespace foldnorm
