#include "row_norm/cuda/pipelined_rows.cuh"

namespace foldnorm::cuda {
namespace {

template <class Math, class AnyStager>
class PipelinedBackward {
 public:
  using Args = RowNormBackward;
  using Statistic = typename Math::template GradientSums<>;
  using Stager = AnyStager;
  using Slice = typename Stager::Slice;
  static constexpr int kInputs = 3;
  static constexpr bool kReducesInGrid = true;
  // The general kernels for whole packs have no registers to spare before the map.
  static constexpr int kEarlyInputs = Stager::kGeneral && Slice::kPack > 1 ? 0 : 2;

  static __device__ __forceinline__ const ConstRows& input(const Args& args, int i) {
    return i == 0 ? args.input : i == 1 ? args.grad_output : args.grad_sum;
  }

  __device__ __forceinline__ PipelinedBackward(const Args& args, const PipelinedStep& step,
                                               const Slice& slice, const Stager& stager,
                                               float inverse_width)
      : args_(args), step_(step), slice_(slice), stager_(stager), inverse_width_(inverse_width) {
    load_parameter(slice, args.weight, offset_of_weight(args), kNoWeight, gain_);
    if constexpr (Math::Epilogue::kIsFused)
      load_parameter(slice, args.bias, kNoBias, kNoBias, bias_);
  }

  __device__ __forceinline__ void look_ahead(std::int64_t row) {
    next_scale_ = Math::saved(args_, row);
  }

  __device__ __forceinline__ void load(std::int64_t row, char* stage) {
    const RowScale scale = next_scale_;
    rstd_ = scale.rstd;
    stager_.read(args_.input, row, step_.pass.staging.inputs[0], stage,
                 [&](int i, float x) { z_[i] = Math::normalize(x, scale); });
    stager_.read(args_.grad_output, row, step_.pass.staging.inputs[1], stage,
                 [&](int i, float grad) { g_[i] = grad; });
    if constexpr (Math::Epilogue::kIsFused) {
      through_epilogue<Math, Slice::kElements>(args_.epilogue, [&](auto epilogue, int i) {
        g_[i] = epilogue.affine_gradient(g_[i], z_[i], gain_[i], bias_[i]);
      });
    }
    if (row < args_.rows) {
      unrolled<Slice::kElements>([&](int i) {
        grad_weight_[i] = Affine::add_weight_gradient(g_[i], z_[i], grad_weight_[i]);
        grad_bias_[i] += g_[i];
      });
    }
    unrolled<Slice::kElements>([&](int i) { g_[i] = Affine::z_gradient(g_[i], gain_[i]); });
  }

  __device__ __forceinline__ Statistic fold() const { return fold_gradient<Math>(slice_, z_, g_); }

  __device__ __forceinline__ void map(std::int64_t row, const Statistic& total, char* stage) {
    if (!wants_input_gradient(args_)) return;
    const float pull = Math::pull(inverse_width_, rstd_, args_.epilogue);
    unrolled<Slice::kElements>(
        [&](int i) { g_[i] = Math::input_gradient(z_[i], g_[i], total, pull, rstd_); });
    if (args_.grad_sum.data != nullptr) {
      stager_.read(args_.grad_sum, row, step_.pass.staging.inputs[2], stage,
                   [&](int i, float grad) { g_[i] = Math::Prologue::total_gradient(g_[i], grad); });
    }
    if (args_.grad_input.data != nullptr) stager_.write(args_.grad_input, row, g_);
    if (args_.grad_residual.data != nullptr) stager_.write(args_.grad_residual, row, g_);
  }

  __device__ __forceinline__ void finish(unsigned piece) {
    const bool for_weight = args_.grad_weight.data != nullptr;
    if (for_weight) sum_teams(grad_weight_, destination(args_.grad_weight, 0), piece);
    if (args_.grad_bias.data != nullptr) {
      sum_teams(grad_bias_, destination(args_.grad_bias, for_weight ? 1 : 0), piece);
    }
  }

 private:
  static constexpr int N = Slice::kPack;

  __device__ __forceinline__ Vector destination(const Vector& gradient, int index) const {
    if (step_.partial_gradients == nullptr) return gradient;
    return {step_.partial_gradients +
                (index * gridDim.y + blockIdx.y) * plan::partial_pitch(args_.width),
            DType::float32};
  }

  // Adds up the block's teams: within a warp by shuffles, then through the idle stages.
  __device__ __forceinline__ void sum_teams(float* sums, const Vector& to, unsigned piece) const {
#pragma unroll 1
    for (unsigned distance = blockDim.x; distance < kWarp; distance *= 2) {
#pragma unroll
      for (int i = 0; i < Slice::kElements; ++i)
        sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    const int teams_in_warp = kWarp >> log2_of(team_lanes());
    const int layers = static_cast<int>(blockDim.y) >> log2_of(teams_in_warp);
    const int capacity = static_cast<int>(blockDim.x) * step_.pass.geometry.packs * N;
    const std::int64_t first = std::int64_t{piece} * capacity;
    const int pitch = round_up(capacity, 4);
    auto* by_layer = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
    if ((threadIdx.y & (teams_in_warp - 1)) == 0) {
      float* own =
          by_layer + (threadIdx.y >> log2_of(teams_in_warp)) * pitch + (slice_.first - first);
      if constexpr (N > 1) {
        slice_.for_each_pack([&](int k) {
          Pack<DType::float32, N>::round(sums + k * N).store(own + k * slice_.step);
        });
      } else {
        slice_.for_each([&](int i, int columns) { own[columns] = sums[i]; });
      }
    }
    __syncthreads();
    const auto columns = static_cast<int>(min(args_.width - first, std::int64_t{capacity}));
    const int threads = static_cast<int>(blockDim.x * blockDim.y);
#pragma unroll 1
    for (int at = 4 * static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x); at < columns;
         at += 4 * threads) {
      store_four(to, first + at, sum_layers(by_layer + at, layers, pitch).value, columns - at);
    }
  }

  const Args& args_;
  const PipelinedStep& step_;
  const Slice& slice_;
  const Stager& stager_;
  float inverse_width_;
  RowScale next_scale_ = {};
  float rstd_;
  float gain_[Slice::kElements];
  float grad_weight_[Slice::kElements] = {};
  float grad_bias_[Slice::kElements] = {};
  float z_[Slice::kElements];
  float g_[Slice::kElements];
  float bias_[Slice::kElements];  // only under a fused epilogue
};

}  // namespace

void launch_pipelined(const RowNormBackward& args, const PipelinedStep& step,
                      const Context& context) {
  launch_pipelined_rows<PipelinedBackward, plan::backward_kernels>(args, step, context);
}

}  // namespace foldnorm::cuda
