// Makes a PyTorch operator of a Similarity, with gradients, that torch.compile can trace.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/library.h>

#include "foldnorm/similarity.h"
#include "torch_storage.h"

// PyTorch aborts at the second TORCH_LIBRARY of a namespace, which an edited operator brings when
// it is built again in one process. A namespace may have any number of fragments.
#undef TORCH_LIBRARY
#define TORCH_LIBRARY TORCH_LIBRARY_FRAGMENT

namespace foldnorm {

template <const Similarity& kSimilarity>
class TorchSimilarity : public torch::autograd::Function<TorchSimilarity<kSimilarity>> {
 public:
  // Defines `name(Tensor x, Tensor y, float eps=1e-8) -> Tensor`, for a name like "mine::cosine".
  // It folds the last dimension of two tensors of one shape and dtype, and gives float32.
  // A later build that defines the same name replaces it.
  static void define(torch::Library& library, const std::string& name) noexcept {
    own_name() = name;
    try {
      add(library, "", "(Tensor x, Tensor y, float eps=1e-8) -> Tensor",
          c10::DispatchKey::CompositeImplicitAutograd, &checked);
      add(library, "_forward", "(Tensor x, Tensor y, float eps, bool save) -> (Tensor, Tensor)",
          c10::DispatchKey::CompositeExplicitAutograd, &run_forward);
      add(library, "_backward",
          "(Tensor grad, Tensor x, Tensor y, Tensor sums, float eps, bool for_x, bool for_y) -> "
          "(Tensor, Tensor)",
          c10::DispatchKey::CompositeExplicitAutograd, &run_backward);
      add(library, "_build_id", "() -> int", c10::DispatchKey::CompositeExplicitAutograd,
          &build_id);
    } catch (const std::exception& error) {
      // This runs while the library is loaded, where an exception would abort the process.
      TORCH_WARN("foldnorm could not define ", name, ": ", error.what());
    }
  }

  using Tensor = at::Tensor;

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Tensor& y,
                        double eps, bool save) {
    static const auto op = find<decltype(run_forward)>("_forward");
    const at::AutoDispatchBelowADInplaceOrView below;
    auto [similarity, sums] = op.call(x, y, eps, save);
    context->save_for_backward({x, y, sums});
    context->saved_data["eps"] = eps;
    return similarity;
  }

  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& grads) {
    TORCH_CHECK(!at::GradMode::is_enabled(), own_name(), " has no second derivative");
    TORCH_CHECK(is_latest_build(), own_name(),
                " was built again since this forward pass; run the forward pass again");
    static const auto op = find<decltype(run_backward)>("_backward");
    const at::AutoDispatchBelowADInplaceOrView below;
    const std::vector<Tensor> saved = context->get_saved_variables();
    const bool for_x = context->needs_input_grad(0);
    const bool for_y = context->needs_input_grad(1);
    const auto [grad_x, grad_y] = op.call(grads[0], saved[0], saved[1], saved[2],
                                          context->saved_data["eps"].toDouble(), for_x, for_y);
    return {for_x ? grad_x : Tensor(), for_y ? grad_y : Tensor(), {}, {}};
  }

 private:
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };

  template <class Function>
  static void add(torch::Library& library, const char* suffix, const char* signature,
                  c10::DispatchKey key, Function* function) {
    const std::string name = own_name() + suffix;
    if (!c10::Dispatcher::singleton().findSchema({name, ""}))
      library.def((name + signature).c_str());
    Silence silence;  // PyTorch warns that a kernel is replaced, which is the purpose
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    library.impl(name.c_str(), torch::dispatch(key, function));
  }

  // Each build has its own kSimilarity, and no build is ever unloaded.
  static std::int64_t build_id() { return reinterpret_cast<std::intptr_t>(&kSimilarity); }

  static bool is_latest_build() {
    static const auto op = find<decltype(build_id)>("_build_id");
    // Straight to the kernel, so that no tracer records the call.
    return op.redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU)) == build_id();
  }

  template <class Signature>
  static auto find(const char* suffix) {
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow((own_name() + suffix).c_str(), "")
        .template typed<Signature>();
  }

  static void check_pair(const Tensor& x, const Tensor& y) {
    TORCH_CHECK(x.dim() > 0 && x.sym_sizes() == y.sym_sizes(), own_name(), ": x has shape ",
                x.sym_sizes(), " and y has ", y.sym_sizes(), ", but they must have one shape");
    TORCH_CHECK(x.scalar_type() == y.scalar_type() && dtype_of(x), own_name(), ": x is ",
                x.scalar_type(), " and y is ", y.scalar_type(),
                ", but both must be float32, float16 or bfloat16");
    TORCH_CHECK(x.device() == y.device() && (x.is_cpu() || x.is_cuda() || x.is_meta()), own_name(),
                ": x is on ", x.device(), " and y is on ", y.device(),
                ", but both must be on the CPU or one GPU");
    check_stored("x", x);
    check_stored("y", y);
  }

  static Tensor checked(const Tensor& x, const Tensor& y, double eps) {
    check_pair(x, y);
    const bool save = at::GradMode::is_enabled() && (x.requires_grad() || y.requires_grad());
    return TorchSimilarity::apply(x, y, eps, save);
  }

  static std::optional<DType> dtype_of(const Tensor& tensor) {
    if (tensor.scalar_type() == at::kHalf) return DType::float16;
    if (tensor.scalar_type() == at::kBFloat16) return DType::bfloat16;
    return tensor.scalar_type() == at::kFloat ? std::optional(DType::float32) : std::nullopt;
  }

  static ConstRows rows_of(const Tensor& dense) {
    return {dense.const_data_ptr(), dtype_of(dense).value(), dense.size(-1)};
  }

  static Context context_of(const Tensor& tensor) {
#ifdef USE_CUDA
    if (tensor.is_cuda()) {
      Context context = {tensor.get_device()};
      TORCH_CHECK(aoti_torch_get_current_cuda_stream(context.cuda_device, &context.stream) ==
                      AOTI_TORCH_SUCCESS,
                  own_name(), ": PyTorch gave no current stream for ", tensor.device());
      return context;
    }
#endif
    TORCH_CHECK(tensor.is_cpu(), own_name(), " was compiled without USE_CUDA");
    return {.parallel_for = [](std::int64_t count,
                               const std::function<void(std::int64_t, std::int64_t)>& body) {
      at::parallel_for(0, count, 1, body);
    }};
  }

  static std::tuple<Tensor, Tensor> run_forward(const Tensor& x, const Tensor& y, double eps,
                                                bool save) {
    check_pair(x, y);
    const at::TensorOptions floats = x.options().dtype(at::kFloat);
    const Tensor similarity = at::empty_symint(x.sym_sizes().slice(0, x.dim() - 1), floats);
    const Tensor sums =
        at::empty_symint({similarity.sym_numel(), save ? kSimilarity.sums : 0}, floats);
    if (x.is_meta()) return {similarity, sums};
    const Tensor dense[] = {x.contiguous(), y.contiguous()};
    Tensor workspace;
    kSimilarity.forward(
        {similarity.numel(), x.size(-1), rows_of(dense[0]), rows_of(dense[1]),
         static_cast<float>(eps), similarity.mutable_data_ptr<float>(),
         save ? sums.mutable_data_ptr<float>() : nullptr},
        context_of(x), [&](std::size_t bytes) {
          workspace = at::empty({static_cast<std::int64_t>(bytes)}, floats.dtype(at::kByte));
          return Workspace(static_cast<std::byte*>(workspace.mutable_data_ptr()), bytes);
        });
    return {similarity, sums};
  }

  // A gradient that is not wanted has no elements.
  static std::tuple<Tensor, Tensor> run_backward(const Tensor& grad, const Tensor& x,
                                                 const Tensor& y, const Tensor& sums, double eps,
                                                 bool for_x, bool for_y) {
    check_pair(x, y);
    const auto gradient = [&](bool wanted) {
      return wanted ? at::empty_symint(x.sym_sizes(), x.options()) : at::empty({0}, x.options());
    };
    const Tensor grad_x = gradient(for_x);
    const Tensor grad_y = gradient(for_y);
    if (x.is_meta()) return {grad_x, grad_y};
    // A compiled graph may hold the sums of an earlier build.
    TORCH_CHECK(grad.sizes() == x.sizes().slice(0, x.dim() - 1) &&
                    sums.sizes() == at::IntArrayRef({grad.numel(), kSimilarity.sums}) &&
                    grad.device() == x.device() && sums.device() == x.device(),
                own_name(), ": grad and sums must have one value and ", kSimilarity.sums,
                " for each row of x, on its device");
    check_stored("grad", grad);
    check_stored("sums", sums);
    const Tensor dense[] = {x.contiguous(), y.contiguous(), sums.contiguous(), grad.contiguous()};
    const auto written = [&](const Tensor& to) {
      return Rows{to.numel() > 0 ? to.mutable_data_ptr() : nullptr, dtype_of(x).value(),
                  x.size(-1)};
    };
    kSimilarity.backward({grad.numel(), x.size(-1), rows_of(dense[0]), rows_of(dense[1]),
                          static_cast<float>(eps), dense[2].const_data_ptr<float>(),
                          dense[3].const_data_ptr<float>(), 1, written(grad_x), written(grad_y)},
                         context_of(x));
    return {grad_x, grad_y};
  }

  // In a function, since define() runs while static objects are still being made.
  static std::string& own_name() {
    static std::string name;
    return name;
  }
};

}  // namespace foldnorm
