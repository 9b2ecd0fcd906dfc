// The cross entropy that a loss may add. V is a float or a CPU vector of floats.
//
// It is a sum over a sum of *shares*, as in PyTorch. Under a softmax a label's share is its class's
// weight, and each element of a dense target has 1 / classes. Under a sigmoid each element has 1.
#pragma once

#include "common/statistics.h"
#include "foldnorm/overlap_loss.h"

namespace foldnorm {

struct EntropyMath {
  using Statistic = Sums<2>;  // the cross entropy, and the shares

  static FOLDNORM_INLINE float weight_of(const OverlapLoss& problem, int c) {
    const float* weights = problem.cross_entropy.class_weight;
    const float weight = weights != nullptr ? weights[c] : 1.0F;
    return weight < 0 ? NAN : weight;
  }

  // So that input which is all ignored has no loss and no gradient.
  static FOLDNORM_INLINE float inverse_of(float shares) { return shares == 0 ? 0 : 1 / shares; }

  // Of a logit whose class has `weighted` as its target times its weight. `most` is the largest
  // logit at its position, and `log_total` the logarithm of the softmax's denominator. A class that
  // is masked by −inf adds nothing.
  template <class Device, class V>
  static FOLDNORM_INLINE V of_softmax(const V& logit, const V& weighted, const V& most,
                                      const V& log_total) {
    return Device::select(weighted == 0, V(0), V(weighted * ((most - logit) + log_total)));
  }

  template <class Device, class V>
  static FOLDNORM_INLINE V of_sigmoid(const V& logit, const V& t, float weight) {
    const V negative = 1 - t;
    const V positive = t * weight;
    const V tail = log_of_one_plus<Device>(Device::exp_of_negative(-Device::magnitude(logit)));
    return multiply_add<V>(logit, Device::select(logit > 0, negative, V(-positive)),
                           tail * (negative + positive));
  }

  // By the logit. `weighted` is `gradient` times the class's weight.
  template <class V>
  static FOLDNORM_INLINE V sigmoid_gradient(const V& p, const V& t, float gradient,
                                            float weighted) {
    return p * (1 - t) * gradient - (1 - p) * t * weighted;
  }

 private:
  // For x from 0 to 1, within 2e-8 of it before rounding: the series of 2 atanh(x / (2 + x)).
  template <class Device, class V>
  static FOLDNORM_INLINE V log_of_one_plus(const V& x) {
    const V ratio = x * Device::inverse(V(2 + x));
    const V square = ratio * ratio;
    V series = multiply_add<V>(square, 2.0F / 13, 2.0F / 11);
    for (const float term : {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F})
      series = multiply_add<V>(series, square, term);
    return series * ratio;
  }
};

}  // namespace foldnorm
