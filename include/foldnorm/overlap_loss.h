// The Tanimoto and Dice losses of segmentation, perhaps with cross entropy, from logits and labels.
#pragma once

#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm {

enum class Activation : std::uint8_t { none, sigmoid, softmax };

// The similarity of a prediction p and its target t. Each has eps added above and below.
enum class Overlap : std::uint8_t {
  tanimoto,                  // Σpt / (Σp² + Σt² − Σpt)
  tanimoto_with_complement,  // the mean of that and the same for 1 − p and 1 − t
  dice,                      // 2Σpt / (Σp + Σt)
  squared_dice,              // 2Σpt / (Σp² + Σt²)
  plain_sums,                // Σpt, Σp and Σt themselves, for Reduction::unscored
};

// `unscored` gives the sums in the place of the losses, and the backward pass takes their gradient.
enum class Reduction : std::uint8_t { none, mean, sum, unscored };

// The first three are those of DType.
enum class TargetType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  uint8,
  int8,
  uint16,
  int16,
  uint32,
  int32,
  int64,
};

constexpr int size_of(TargetType type) {
  constexpr int kSizes[] = {4, 2, 2, 1, 1, 2, 2, 4, 4, 8};
  return kSizes[static_cast<int>(type)];
}

inline constexpr int kMaxLossClasses = 512;

// Further from a half than this, a value is no probability but a logit, or a mask's 255. Resampled
// soft labels overshoot 0 and 1 by less.
inline constexpr float kMostFromHalf = 1;

// Arrays are indexed by sample, class and position. Their classes or their positions are adjacent.
struct LossTarget {
  const void* data = nullptr;
  TargetType type = TargetType::int64;
  Strides strides = {};
  // One class for each position, as an integer or a float32, and the positions are adjacent. A
  // label that is no class throws on the CPU, and makes its sample's losses NaN on CUDA.
  bool is_labels = true;
  bool ignores = false;  // whether a label or an element equal to `ignored` is left out
  std::int64_t ignored = 0;
};

// Makes the result overlap_weight · the mean loss + weight · the mean cross entropy: the usual one
// under a softmax, and the binary one under a sigmoid. It counts the background, and is 0 if
// everything is ignored.
struct CrossEntropy {
  bool is_added = false;
  float overlap_weight = 1;
  float weight = 1;
  const float* class_weight =
      nullptr;  // optional, one for each class; under a sigmoid, of its positives
};

// A loss is 1 − similarity, for each sample and class. No size is 0, and a softmax needs two
// classes. A negative weight, or a p or t outside −0.5 to 1.5, throws on the CPU. On CUDA it makes
// the loss of its class NaN.
struct OverlapLoss {
  std::int64_t samples = 0;
  int classes = 0;
  std::int64_t positions = 0;
  ConstVolume input = {};
  LossTarget target = {};
  Activation activation = Activation::none;
  Overlap overlap = Overlap::tanimoto;
  bool batch = false;              // sum over the samples too, for one loss a class
  bool include_background = true;  // if not, class 0 has no loss
  const float* weight = nullptr;   // optional, one for each class that has a loss
  float eps = 1e-6F;
  Reduction reduction = Reduction::mean;
  float eps_gap = 0;                // the eps below the fraction, less the one above
  CrossEntropy cross_entropy = {};  // needs an activation, a Dice overlap, and the mean or no score
};

// For each class, of each sample unless `batch` is set. The last two of four add up, over all of
// them, to the cross entropy and to what it is divided by.
constexpr int sums_for_class(const OverlapLoss& problem) {
  return problem.cross_entropy.is_added ? 4 : 3;
}

struct OverlapLossForward {
  OverlapLoss problem;
  float* loss = nullptr;  // one, or without reduction all of them, by sample and then class
  float* sums = nullptr;  // optional, for the backward pass
};

struct OverlapLossBackward {
  OverlapLoss problem;
  const float* sums = nullptr;
  const float* grad_loss = nullptr;  // laid out like the loss
  Volume gradient = {};
  bool by_target = false;  // the gradient by a target that is not labels, instead of by the input
};

FOLDNORM_DECLARE_OPERATOR(OverlapLossForward);
FOLDNORM_DECLARE_OPERATOR(OverlapLossBackward);

}  // namespace foldnorm
