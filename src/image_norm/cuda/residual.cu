// The passes that meet a residual: the forward map, the backward fold, which also writes the
// residual's gradient, and the backward map if that was rounded. They have too many operands to
// hold or to stage a tile, so it streams through registers. Dtypes and strides are run-time values.
#include "image_norm/cuda/launch.cuh"

namespace foldnorm::cuda {
namespace {

// A thread's way through one operand.
template <class Block>
class Stream {
 public:
  static constexpr int kBatch = Block::kRun == 1 ? 8 : 4;  // about 64 KiB in flight on an SM
  using Values = Batch<kBatch, Block::kRun>;

  template <class AnyVolume>
  __device__ __forceinline__ Stream(const Block& block, const AnyVolume& volume)
      : dtype_(volume.dtype),
        step_(block.tiling.walkers * Block::kPositions * volume.strides[2] * size_of(dtype_)) {
    const std::int64_t position =
        std::int64_t{block.piece} * block.tiling.tile_positions + block.walker * Block::kPositions;
    at_ = static_cast<const char*>(volume.data) +
          (block.sample * volume.strides[0] + block.channel(0) * volume.strides[1] +
           position * volume.strides[2]) *
              size_of(dtype_);
  }

  // Of the next batch, which has `runs` or more. Nothing waits for them before widened().
  __device__ __forceinline__ void start_loading(int runs) {
    std::memset(bits_, 0, sizeof(bits_));  // or the last batch's would be kept beside the floats
    const auto load = [&]<DType D>(DTypeTag<D>) {
      for_each_run(runs, [&](int k, const char* at) {
        const auto run = Pack<D, Block::kRun>::load_global(at);
        unrolled<decltype(run)::kWords>([&](int i) { bits_[k][i] = run.word[i]; });
      });
    };
    if (dtype_ == DType::float32) return load(DTypeTag<DType::float32>{});
    load(DTypeTag<DType::bfloat16>{});
  }

  [[nodiscard]] __device__ __forceinline__ Values widened() const {
    Values values;
    with_dtype(dtype_, [&](auto tag) {
      unrolled<kBatch>([&](int k) {
        Pack<decltype(tag)::value, Block::kRun> run;
        unrolled<decltype(run)::kWords>([&](int i) { run.word[i] = bits_[k][i]; });
        run.unpack(values.value[k]);
      });
    });
    return values;
  }

  __device__ __forceinline__ void store(const Values& values, int runs) {
    with_dtype(dtype_, [&](auto tag) {
      for_each_run(runs, [&](int k, const char* at) {
        Pack<decltype(tag)::value, Block::kRun>::round(values.value[k])
            .store_global(const_cast<char*>(at));
      });
    });
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each_run(int runs, Body body) {
    unrolled<kBatch>([&](int k) {
      if (k < runs) body(k, at_);
      at_ = computed_once(at_ + step_);
    });
  }

  DType dtype_;
  std::int64_t step_;
  const char* at_;
  std::uint32_t bits_[kBatch][Block::kRun];
};

template <class Block>
__device__ __forceinline__ int runs_of(const Block& block) {
  const ImageTiling& tiling = block.tiling;
  const unsigned positions =
      block.piece + 1 == tiling.tiles ? tiling.last_positions : tiling.tile_positions;
  const unsigned runs =
      (positions / Block::kPositions + tiling.walkers - 1 - block.walker) / tiling.by_walkers;
  return block.is_idle ? 0 : static_cast<int>(runs);
}

template <class Family, int kGrain>
__global__ void __launch_bounds__(plan::kMaxImageThreads, 1)
    residual_forward(const __grid_constant__ ImageMath<Family, Gpu, ImageNormForward> math,
                     const __grid_constant__ ImageTiling tiling) {
  using Block = ImageBlock<kGrain, false>;
  const Block block(tiling);
  Stream input(block, math.args.problem.input);
  Stream residual(block, math.args.residual);
  Stream output(block, math.args.output);
  int runs = runs_of(block);
  input.start_loading(runs);
  residual.start_loading(runs);
  await_previous_kernel();
  ChannelTerms<float> terms[Block::kChannels];
  block.load_terms(math, terms);
#pragma unroll 1
  while (true) {
    auto x = input.widened();
    const auto added = residual.widened();
    with_gate(typename Family::Gates{}, math.args.problem.gate, [&](auto gate) {
      x.for_each([&](int k, int j) {
        x.value[k][j] = WithResidual::output<Gpu, decltype(gate)::value>(
            terms[j % Block::kChannels], x.value[k][j], added.value[k][j]);
      });
    });
    output.store(x, runs);
    runs -= Stream<Block>::kBatch;
    if (runs <= 0) return;
    input.start_loading(runs);
    residual.start_loading(runs);
  }
}

template <class Family, int kGrain>
__global__ void __launch_bounds__(plan::kMaxImageThreads, 1)
    residual_backward(const __grid_constant__ ImageMath<Family, Gpu, ImageNormBackward> math,
                      const __grid_constant__ ImageTiling tiling, Partial<Sums<4>>* partials,
                      const Partial<Sums<4>>* totals) {
  using Block = ImageBlock<kGrain, true>;
  constexpr int N = Block::kChannels;
  const ImageNorm& problem = math.args.problem;
  const bool is_output = output_tells_gate(problem.gate, problem.negative_slope);
  const bool maps = tiling.step == Step::map;
  if (!maps) let_next_kernel_start();
  const Block block(tiling);
  Stream input(block, problem.input);
  Stream incoming(block, math.args.grad_output);
  Stream kept(block, math.args.output_or_residual);
  Stream result(block, maps ? math.args.grad_input : math.args.grad_residual);
  ChannelTerms<float> terms[N];
  block.load_terms(math, terms);
  if (totals != nullptr) {
    totals += block.first_group(math.groups_in_sample());
    unrolled<N>([&](int j) {
      terms[j] = math.pulled(terms[j], block.channel(j), totals[block.group_in_layer(j)].entry, {});
    });
  }
  Sums<4> sums[N] = {};
#pragma unroll 1
  for (int runs = runs_of(block); runs > 0; runs -= Stream<Block>::kBatch) {
    input.start_loading(runs);
    incoming.start_loading(runs);
    kept.start_loading(runs);
    const auto x = input.widened();
    const auto known = kept.widened();
    auto grad = incoming.widened();
    with_gate(typename Family::Gates{}, problem.gate, [&](auto gate) {
      x.for_each([&](int k, int j) {
        grad.value[k][j] = WithResidual::gradient<Gpu, decltype(gate)::value>(
            terms[j % N], x.value[k][j], grad.value[k][j], known.value[k][j], is_output);
      });
    });
    if (maps) {
      x.for_each([&](int k, int j) {
        grad.value[k][j] = input_gradient(terms[j % N], x.value[k][j], grad.value[k][j]);
      });
    } else {
      x.for_each([&](int k, int j) {
        if (k >= runs) return;
        Family::template add_gradient<Gpu, Gate::none>(sums[j % N], terms[j % N], x.value[k][j],
                                                       grad.value[k][j]);
      });
    }
    result.store(grad, runs);
  }
  if (maps) return;
  block.template fill_table<N>(
      [&](int j) { return Family::completed(sums[j], terms[j], problem.formula); });
  block.keep_channels(partials, true);
}

// Calls body(the family, the grain as a constant).
template <class Body>
void with_kernel(const ImageNorm& problem, const plan::ImagePass& pass, Body&& body) {
  with_index<plan::kGrains.size()>(pass.grain, [&](auto grain) {
    if (has_sides(problem)) return body(Conditioned{}, grain);
    body(NormThenGate{}, grain);
  });
}

}  // namespace

void add_residual(const ImageNormForward& args, const plan::ImagePass& pass, bool overlaps,
                  const Context& context) {
  with_kernel(args.problem, pass, [&]<class Family>(Family, auto grain) {
    launch<residual_forward<Family, decltype(grain)::value>>(
        launch_of(pass, overlaps), context, ImageMath<Family, Gpu, ImageNormForward>(args),
        pass.tiling);
  });
}

void differentiate_residual(const ImageNormBackward& args, const plan::ImagePass& pass,
                            Partial<Sums<4>>* partials, const Partial<Sums<4>>* totals,
                            const Context& context) {
  with_kernel(args.problem, pass, [&]<class Family>(Family, auto grain) {
    launch<residual_backward<Family, decltype(grain)::value>>(
        launch_of(pass, false), context, ImageMath<Family, Gpu, ImageNormBackward>(args),
        pass.tiling, partials, totals);
  });
}

}  // namespace foldnorm::cuda
