// The losses without a softmax, against a target like the input. No class needs another, so each
// plane is streamed as a row.
#include "common/cuda/arithmetic.cuh"
#include "common/cuda/streamed_rows.cuh"
#include "common/cuda/unrolled.cuh"
#include "loss/cuda/planes.h"

namespace foldnorm::cuda {
namespace {

using plan::LossPlanes;
using Statistic = OverlapMath::Statistic<>;

// A pack of a bool or uint8 mask.
template <int N>
struct Bytes {
  static constexpr int kBytes = N;
  std::uint32_t word[N / 4];

  static __device__ __forceinline__ Bytes load(const void* from) {
    if constexpr (N == 4) {
      return {*static_cast<const std::uint32_t*>(from)};
    } else {
      const uint2 pair = *static_cast<const uint2*>(from);
      return {pair.x, pair.y};
    }
  }

  // The byte goes into the mantissa of 2²³, since a conversion would queue with the sigmoid.
  __device__ __forceinline__ float operator[](int j) const {
    return __uint_as_float(__byte_perm(word[j / 4], 0x4b000000U, 0x7540 + j % 4)) - 0x1p23F;
  }
};

// A team's piece of a plane. T is the target's elements beside one pack of the input.
template <DType D, class T>
class PlanePiece : public StreamedPiece {
 public:
  static constexpr int N = kPackElements<D>;

  __device__ __forceinline__ PlanePiece(const OverlapLoss& problem, const LossPlanes& planes,
                                        unsigned block)
      : StreamedPiece(block, planes.geometry.pieces, planes.piece_width, problem.positions),
        sample(static_cast<unsigned>(row) / problem.classes),
        plane(static_cast<unsigned>(row) - sample * problem.classes),
        is_real(sample < problem.samples),
        problem_(problem) {}

  // In elements from the start of an operand.
  [[nodiscard]] __device__ __forceinline__ std::int64_t offset(const Strides& strides) const {
    return sample * strides[0] + plane * strides[1] + first;
  }

  // Calls use(index, a pack's predictions, its targets, its input).
  template <class Use>
  __device__ __forceinline__ void for_each_pack(Use use) const {
    constexpr int K = plan::kPlanePacks;
    constexpr int kTargetSize = T::kBytes / N;
    const char* input =
        static_cast<const char*>(problem_.input.data) + offset(problem_.input.strides) * kSizeOf<D>;
    const char* target = static_cast<const char*>(problem_.target.data) +
                         offset(problem_.target.strides) * kTargetSize;
    const int step = blockDim.x * N;
#pragma unroll 1
    for (int i = threadIdx.x * N; i < length; i += K * step) {
      Pack<D> inputs[K];
      T targets[K];
      unrolled<K>([&](int k) {
        if (i + k * step >= length) return;
        inputs[k] = Pack<D>::load(input + (i + k * step) * kSizeOf<D>);
        targets[k] = T::load(target + (i + k * step) * kTargetSize);
      });
      unrolled<K>([&](int k) {
        if (i + k * step >= length) return;
        float p[N];
        inputs[k].unpack(p);
        if (problem_.activation == Activation::sigmoid)
          unrolled<N>([&](int j) { p[j] = Gpu::sigmoid(p[j]); });
        use(i + k * step, p, targets[k], inputs[k]);
      });
    }
  }

  unsigned sample;
  unsigned plane;
  bool is_real;

 private:
  const OverlapLoss& problem_;
};

// The cross entropy keeps the logits beside the predictions, which costs a resident block.
template <DType D, class T, bool kEntropy>
__global__ void __launch_bounds__(plan::kMaxLossThreads, T::kBytes > kPackBytes ? 2
                                                         : kEntropy             ? 3
                                                                                : 4)
    planes_forward(const __grid_constant__ OverlapLoss problem,
                   const __grid_constant__ LossPlanes planes, float ignored, float4* partials) {
  const PlanePiece<D, T> own(problem, planes, blockIdx.x);
  await_previous_kernel();
  let_next_kernel_start();
  Statistic sums = {};
  float elements = 0;  // the cross entropy itself takes the place of the third sum
  if (own.is_real) {
    own.for_each_pack([&](int /*i*/, float* p, const T& t, [[maybe_unused]] const Pack<D>& logits) {
      if (problem.activation == Activation::none)
        unrolled<kPackElements<D>>([&](int j) { p[j] = OverlapMath::as_probability<Gpu>(p[j]); });
      Statistic of_pack = {};
      OverlapMath::with_sums_of(problem.overlap, [&](auto overlap) {
        unrolled<kPackElements<D>>([&](int j) {
          if (t[j] == ignored) return;
          OverlapMath::add<decltype(overlap)::value>(of_pack, p[j],
                                                     OverlapMath::as_probability<Gpu>(t[j]));
        });
      });
      if constexpr (kEntropy) {
        const float weight = EntropyMath::weight_of(problem, own.plane);
        unrolled<kPackElements<D>>([&](int j) {
          if (t[j] == ignored) return;
          of_pack.value[OverlapMath::kEntropy] += EntropyMath::of_sigmoid<Gpu>(
              logits[j], OverlapMath::as_probability<Gpu>(t[j]), weight);
          elements += 1;
        });
      }
      sums = merge(sums, of_pack);
    });
  }
  const auto total = fold_to_first_thread(
      OverlapMath::Row{{sums.value[0], sums.value[1], sums.value[2], elements}}, shared_memory());
  if (threadIdx.x != 0 || !own.is_real) return;
  const std::int64_t row = problem.batch ? own.plane * problem.samples + own.sample : own.row;
  partials[row * planes.geometry.pieces + own.piece] = to_slot(total);
}

template <DType D, class T>
__global__ void __launch_bounds__(plan::kMaxLossThreads, T::kBytes > kPackBytes ? 2 : 3)
    planes_backward(const __grid_constant__ OverlapLossBackward args,
                    const __grid_constant__ LossPlanes planes, float ignored) {
  constexpr int N = kPackElements<D>;
  // From the end, which L2 still holds.
  const PlanePiece<D, T> own(args.problem, planes, gridDim.x - 1 - blockIdx.x);
  char* gradient =
      static_cast<char*>(args.gradient.data) + own.offset(args.gradient.strides) * kSizeOf<D>;
  await_previous_kernel();
  if (!own.is_real) return;
  const OverlapMath::Slopes slopes = OverlapMath::slopes(args, own.sample, own.plane);
  const float entropy_gradient = OverlapMath::entropy_gradient(args);
  own.for_each_pack([&](int i, const float* p, const T& t, const Pack<D>& /*logits*/) {
    float grad[N];
    unrolled<N>([&](int j) { grad[j] = slopes.by(p[j], t[j]); });
    if (args.problem.activation == Activation::sigmoid)
      unrolled<N>([&](int j) { grad[j] *= multiply_add(-p[j], p[j], p[j]); });
    if (args.problem.cross_entropy.is_added) {
      unrolled<N>([&](int j) {
        grad[j] += EntropyMath::sigmoid_gradient(p[j], t[j], entropy_gradient, slopes.entropy);
      });
    }
    unrolled<N>([&](int j) { grad[j] = t[j] != ignored ? grad[j] : 0; });
    Pack<D>::round(grad).store(gradient + i * kSizeOf<D>);
  });
}

// Calls body(the input's dtype tag, a value of the target's pack).
template <class Body>
void with_packs(const OverlapLoss& problem, Body&& body) {
  with_dtype(problem.input.dtype, [&](auto tag) {
    constexpr DType D = decltype(tag)::value;
    if (problem.target.type == TargetType::uint8) return body(tag, Bytes<kPackElements<D>>{});
    if (problem.target.type == TargetType::float32)
      return body(tag, Pack<DType::float32, kPackElements<D>>{});
    body(tag, Pack<D>{});
  });
}

}  // namespace

void fold_planes(const OverlapLoss& problem, const plan::LossPlan& plan, void* partials,
                 const Context& context) {
  Launch shape = streamed_launch(plan.planes->geometry, plan.overlaps_launches);
  shape.shared_bytes = plan.planes->geometry.fold_bytes();
  with_packs(problem, [&](auto tag, auto target) {
    with_index<2>(problem.cross_entropy.is_added ? 1 : 0, [&](auto entropy) {
      launch<planes_forward<decltype(tag)::value, decltype(target), decltype(entropy)::value == 1>>(
          shape, context, problem, *plan.planes, LabelCodes(problem).ignored_value,
          static_cast<float4*>(partials));
    });
  });
}

void map_planes(const OverlapLossBackward& args, const plan::LossPlan& plan,
                const Context& context) {
  with_packs(args.problem, [&](auto tag, auto target) {
    launch<planes_backward<decltype(tag)::value, decltype(target)>>(
        streamed_launch(plan.planes->geometry, plan.overlaps_launches), context, args, *plan.planes,
        LabelCodes(args.problem).ignored_value);
  });
}

}  // namespace foldnorm::cuda
