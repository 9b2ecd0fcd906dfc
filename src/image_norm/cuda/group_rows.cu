// The forward pass of a small NCHW problem, with each group as one row of the register skeleton. It
// moves whole packs and has little to work out first, which is what counts in a few waves.
#include "image_norm/cuda/launch.cuh"
#include "row_norm/cuda/register_rows.cuh"

namespace foldnorm::cuda {
namespace {

// One element of a parameter. It is widened only after the fold, so that nothing waits for it.
template <DType P>
class Element {
 public:
  __device__ __forceinline__ void load(const ConstVector& vector, int i, float absent) {
    bits_ = Pack<P, 2>::filled(absent);
    if (vector.data != nullptr) bits_.word[0] = load_bits<P>(vector.data, i);
  }

  [[nodiscard]] __device__ __forceinline__ float value() const { return bits_[0]; }

 private:
  Pack<P, 2> bits_;
};

template <class Family, DType D, DType P>
__global__ void __launch_bounds__(plan::kMaxGroupRowThreads, 2)
    group_rows_forward(const __grid_constant__ ImageMath<Family, Gpu, ImageNormForward> math,
                       const __grid_constant__ plan::GroupRows plan) {
  constexpr int K = plan::kGroupRowPacks;
  constexpr int N = kPackElements<D>;
  const ImageNorm& problem = math.args.problem;
  const RegisterRow<D, K> row(gridDim.x, plan.width, plan.geometry.packs, blockIdx.x);
  await_previous_kernel();
  Pack<D> input[K];
  row.load({problem.input.data, D, plan.width}, input);
  TeamFold fold(shared_memory(), gridDim.y);  // its branch keeps the loads above ahead of these
  const unsigned group = blockIdx.x - blockIdx.x / plan.by_groups * problem.groups;
  Element<P> weights[K];
  Element<P> biases[K];
  Element<P> vs[K];
  unrolled<K>([&](int k) {
    const auto channel =
        static_cast<int>(group * plan.channels + row.column_of(k) / plan.by_positions);
    weights[k].load(problem.weight, channel, kNoWeight);
    biases[k].load(problem.bias, channel, kNoBias);
    vs[k].load(problem.v, channel, 1);
  });
  char* to = row.start(Rows{math.args.output.data, D, plan.width});

  float x[K * N];
  unrolled<K>([&](int k) {
    keep_packed(input[k]);
    input[k].unpack(x + k * N);
  });
  const GroupScale scale = math.scale_of(fold(fold_slice<RowNorm<Norm::layer>>(row, x)));
  with_gate(typename Family::Gates{}, problem.gate, [&](auto gate) {
    row.for_each_pack([&](int k) {
      const auto terms =
          math.in_group({weights[k].value(), biases[k].value(), vs[k].value()}, scale);
      float y[N];
      unrolled<N>([&](int j) {
        y[j] = Family::template output<Gpu, decltype(gate)::value>(terms, x[k * N + j]);
      });
      Pack<D>::round(y).store_global(to + k * kWarp * kPackBytes);
    });
  });
  if (row.first == 0) math.save(blockIdx.x, scale);
}

}  // namespace

void run_rows(const ImageNormForward& args, const plan::GroupRows& plan, bool overlaps,
              const Context& context) {
  const Launch shape = register_launch({.geometry = plan.geometry,
                                        .overlaps = overlaps,
                                        .shared_bytes = plan.geometry.fold_bytes()});
  with_family(args.problem, [&]<class Family>(Family) {
    if constexpr (!std::is_same_v<Family, Maximum> && !std::is_same_v<Family, Conditioned>) {
      const ImageMath<Family, Gpu, ImageNormForward> math(args);
      with_dtype(args.problem.input.dtype, [&](auto tag) {
        constexpr DType D = decltype(tag)::value;
        if (plan.parameters == D)
          return launch<group_rows_forward<Family, D, D>>(shape, context, math, plan);
        launch<group_rows_forward<Family, D, DType::float32>>(shape, context, math, plan);
      });
    }
  });
}

}  // namespace foldnorm::cuda
