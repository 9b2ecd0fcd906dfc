// The maths of LayerNorm and RMSNorm. V is a float or a CPU vector of floats.
#pragma once

#include "common/statistics.h"
#include "row_norm/steps.h"

namespace foldnorm {

template <class Args>
FOLDNORM_INLINE float offset_of_weight(const Args& args) {
  return args.weight.data != nullptr ? args.weight_offset : 0.0F;
}

// Whether the parameters are those that a module has by default.
FOLDNORM_INLINE bool has_usual_parameters(const RowNormForward& args) {
  return args.weight.data != nullptr && args.weight_offset == 0 &&
         (args.bias.data != nullptr) == (args.norm == Norm::layer);
}

struct RowScale {
  float mean;
  float rstd;
};

// What the kernels call the inverse width: the share of one square in what a row is divided by.
FOLDNORM_INLINE float inverse_width_for(const RowEpilogue& epilogue, std::int64_t width) {
  return epilogue.length != 0 ? 1 / (epilogue.length * epilogue.length) : inverse_of(width);
}

FOLDNORM_INLINE float rstd_of(float squares, float inverse_width, float eps) {
  return inverse_sqrt(nan_if_infinite(multiply_add(squares, inverse_width, eps)));
}

// A kernel's `Math`.
template <Norm kNorm, class AnyEpilogue = Affine, class AnyPrologue = AddResidual>
struct RowNorm {
  using Prologue = AnyPrologue;
  using Epilogue = AnyEpilogue;
  static constexpr bool kCentered = kNorm == Norm::layer;
  using Statistic = std::conditional_t<kCentered, Moments, Sums<1>>;

  // With z the normalized input and g its gradient: Σgz, and Σg if centered.
  static constexpr int kGradientSums = kCentered ? 2 : 1;
  template <class V = float>
  using GradientSums = Sums<kGradientSums, V>;

  static FOLDNORM_INLINE Statistic statistic_of(float element) {
    if constexpr (kCentered) {
      return {1, element, 0};
    } else {
      return {element * element};
    }
  }

  static FOLDNORM_INLINE RowScale scale(const Statistic& row, float inverse_width, float eps) {
    if constexpr (kCentered) {
      return {row.mean, rstd_of(row.squared_deviations, inverse_width, eps)};
    } else {
      return {0, rstd_of(row.value[0], inverse_width, eps)};
    }
  }

  // For the kernels that may have a fused epilogue.
  static FOLDNORM_INLINE RowScale scale(const Statistic& row, float inverse_width, float eps,
                                        const RowEpilogue& options) {
    const RowScale found = scale(row, inverse_width, eps);
    return {found.mean, Epilogue::limited(options, found.rstd)};
  }

  // The inverse width for input_gradient(). A row's sums do not pull on it if its factor is fixed.
  static FOLDNORM_INLINE float pull(float inverse_width, float rstd, const RowEpilogue& options) {
    return Epilogue::is_limited(options, rstd) ? 0 : inverse_width;
  }

  template <class Args>
  static FOLDNORM_INLINE void save(const Args& args, std::int64_t row, RowScale scale) {
    if (kCentered && args.mean != nullptr) args.mean[row] = scale.mean;
    if (args.rstd != nullptr) args.rstd[row] = scale.rstd;
  }

  static FOLDNORM_INLINE RowScale saved(const RowNormBackward& args, std::int64_t row) {
    return {kCentered ? args.mean[row] : 0.0F, args.rstd[row]};
  }

  template <class V>
  static FOLDNORM_INLINE V normalize(const V& x, RowScale scale) {
    if constexpr (kCentered) {
      return (x - scale.mean) * scale.rstd;
    } else {
      return x * scale.rstd;
    }
  }

  template <class V>
  static FOLDNORM_INLINE void add_gradient(GradientSums<V>& sums, const V& z, const V& g) {
    sums.value[0] = multiply_add(g, z, sums.value[0]);
    if constexpr (kCentered) sums.value[1] += g;
  }

  template <class V>
  static FOLDNORM_INLINE V input_gradient(const V& z, const V& g, const GradientSums<>& row,
                                          float inverse_width, float rstd) {
    const V slope = -row.value[0] * inverse_width;
    if constexpr (kCentered) {
      return multiply_add<V>(z, slope, g - row.value[1] * inverse_width) * rstd;
    } else {
      return multiply_add(z, slope, g) * rstd;
    }
  }
};

template <class Epilogue = Affine, class Body>
void with_norm(Norm norm, Body&& body) {
  if (norm == Norm::layer) {
    body(RowNorm<Norm::layer, Epilogue>{});
  } else {
    body(RowNorm<Norm::rms, Epilogue>{});
  }
}

// Calls body(the Math that these arguments ask for).
template <class Device, class Args, class Body>
void with_math(const Args& args, Body&& body) {
  if (is_fused(args.epilogue)) return with_norm<Fused<Device>>(args.norm, body);
  with_norm(args.norm, body);
}

FOLDNORM_INLINE bool wants_input_gradient(const RowNormBackward& args) {
  return args.grad_input.data != nullptr || args.grad_residual.data != nullptr;
}

FOLDNORM_INLINE int parameter_gradients(const RowNormBackward& args) {
  return (args.grad_weight.data != nullptr ? 1 : 0) + (args.grad_bias.data != nullptr ? 1 : 0);
}

}  // namespace foldnorm
