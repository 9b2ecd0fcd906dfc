#include "cuda/staged_rows.cuh"

namespace foldnorm::cuda {
namespace {

template <class Math, class AnyStager>
class StagedForward {
 public:
  using Args = RowNormForward;
  using Statistic = typename Math::Statistic;
  using Stager = AnyStager;
  using Columns = typename Stager::Columns;
  static constexpr int kInputs = 2;

  static __device__ __forceinline__ const ConstRows& input(const Args& args, int i) {
    return i == 0 ? args.input : args.residual;
  }

  __device__ __forceinline__ StagedForward(const Args& args, const StagedStep& /*step*/,
                                           const Columns& slice, const Stager& stager,
                                           float inverse_width)
      : args_(args), slice_(slice), stager_(stager), inverse_width_(inverse_width) {
    load_parameter(slice, args.weight, offset_of_weight(args), kNoWeight, gain_);
    load_parameter(slice, args.bias, kNoBias, kNoBias, bias_);
  }

  __device__ __forceinline__ void look_ahead(std::int64_t /*row*/) {}

  template <class BufferOf>
  __device__ __forceinline__ void load(std::int64_t row, BufferOf buffer_of) {
    stager_.read(args_.input, row, buffer_of(0), [&](int i, float value) { x_[i] = value; });
    if (args_.residual.data == nullptr) return;
    stager_.read(args_.residual, row, buffer_of(1), [&](int i, float value) { x_[i] += value; });
    stager_.round(args_.sum.dtype, x_);
    stager_.write(args_.sum, row, x_);
  }

  __device__ __forceinline__ Statistic fold() const { return fold_slice<Math>(slice_, x_); }

  template <class BufferOf>
  __device__ __forceinline__ void map(std::int64_t row, const Statistic& total,
                                      BufferOf /*buffer_of*/) {
    const RowScale scale = Math::scale(total, inverse_width_, args_.eps);
    slice_.for_all(
        [&](int i) { x_[i] = multiply_add(Math::normalize(x_[i], scale), gain_[i], bias_[i]); });
    stager_.write(args_.output, row, x_);
    if (slice_.first == 0 && row < args_.rows) Math::save(args_, row, scale);
  }

  __device__ __forceinline__ void finish(unsigned /*piece*/) {}

 private:
  const Args& args_;
  const Columns& slice_;
  const Stager& stager_;
  float inverse_width_;
  float gain_[Columns::kElements];
  float bias_[Columns::kElements];
  float x_[Columns::kElements];
};

}  // namespace

void launch_staged(const RowNormForward& args, const StagedStep& step, const Context& context) {
  launch_staged_rows<StagedForward, plan::kStagedForward>(args, step, context);
}

}  // namespace foldnorm::cuda
