#include "row_norm/cuda/pipelined_rows.cuh"

namespace foldnorm::cuda {
namespace {

template <class Math, class AnyStager>
class PipelinedForward {
 public:
  using Args = RowNormForward;
  using Statistic = typename Math::Statistic;
  using Stager = AnyStager;
  using Slice = typename Stager::Slice;
  static constexpr int kInputs = 2;
  static constexpr int kEarlyInputs = 2;
  static constexpr bool kReducesInGrid = false;

  static __device__ __forceinline__ const ConstRows& input(const Args& args, int i) {
    return i == 0 ? args.input : args.residual;
  }

  __device__ __forceinline__ PipelinedForward(const Args& args, const PipelinedStep& step,
                                              const Slice& slice, const Stager& stager,
                                              float inverse_width)
      : args_(args), step_(step), slice_(slice), stager_(stager), inverse_width_(inverse_width) {
    load_parameter(slice, args.weight, offset_of_weight(args), kNoWeight, gain_);
    load_parameter(slice, args.bias, kNoBias, kNoBias, bias_);
  }

  __device__ __forceinline__ void look_ahead(std::int64_t /*row*/) {}

  __device__ __forceinline__ void load(std::int64_t row, char* stage) {
    stager_.read(args_.input, row, step_.pass.staging.inputs[0], stage,
                 [&](int i, float value) { x_[i] = value; });
    if (args_.residual.data == nullptr) return;
    stager_.read(args_.residual, row, step_.pass.staging.inputs[1], stage,
                 [&](int i, float value) { x_[i] = Math::Prologue::total(x_[i], value); });
    stager_.round(args_.sum.dtype, x_);
    stager_.write(args_.sum, row, x_);
  }

  __device__ __forceinline__ Statistic fold() const { return fold_slice<Math>(slice_, x_); }

  __device__ __forceinline__ void map(std::int64_t row, const Statistic& total, char* /*stage*/) {
    const RowScale scale = Math::scale(total, inverse_width_, args_.eps, args_.epilogue);
    const auto save = [&] {
      if (slice_.first == 0 && row < args_.rows) Math::save(args_, row, scale);
    };
    if constexpr (kSavesFirst) save();
    through_epilogue<Math, Slice::kElements>(args_.epilogue, [&](auto epilogue, int i) {
      x_[i] = epilogue.output(Math::normalize(x_[i], scale), gain_[i], bias_[i]);
    });
    stager_.write(args_.output, row, x_);
    if constexpr (!kSavesFirst) save();
  }

  __device__ __forceinline__ void finish(unsigned /*piece*/) {}

 private:
  // Below sm_90, a slice of eight packs has no registers left to keep the scale through the map.
#if __CUDA_ARCH__ >= 900
  static constexpr bool kSavesFirst = false;
#else
  static constexpr bool kSavesFirst = Slice::kPack == 4 && Slice::kElements == 32;
#endif

  const Args& args_;
  const PipelinedStep& step_;
  const Slice& slice_;
  const Stager& stager_;
  float inverse_width_;
  float gain_[Slice::kElements];
  float bias_[Slice::kElements];
  float x_[Slice::kElements];
};

}  // namespace

void launch_pipelined(const RowNormForward& args, const PipelinedStep& step,
                      const Context& context) {
  launch_pipelined_rows<PipelinedForward, plan::forward_kernels>(args, step, context);
}

}  // namespace foldnorm::cuda
