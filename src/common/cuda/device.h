// The CUDA side as plain C++ sees it. A CPU-only build has absent.cpp behind it.
#pragma once

#include "common/plan/card.h"
#include "foldnorm/context.h"

namespace foldnorm::cuda {

#ifdef FOLDNORM_CPU_ONLY
inline constexpr bool kIsBuilt = false;
#else
inline constexpr bool kIsBuilt = true;
#endif

inline constexpr int kMaxDevices = 64;  // the bits of a kernel's `prepared` mask

// Makes a device current, for every copy of CUDA's runtime. It then puts the thread's context back,
// and not its device: selecting that would make a context on a card that nobody uses.
class FOLDNORM_API DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard() {
    if (has_switched_) restore();
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void restore() const;

  void* previous_ = nullptr;
  bool has_switched_ = false;
};

// Read once for each device.
FOLDNORM_API const plan::Card& card(int device);

// What the context's stream may use of its card: in a green context, only a part.
plan::Card usable_card(const Context& context);

// Follows a plan. Each operator has a specialization in its family's cuda/.
template <class Args, class Plan>
void run(const Args& args, const Plan& plan, const Context& context, std::byte* workspace);

bool is_capturing(const Context& context);
void move_bytes(const void* source, void* destination, std::size_t bytes, bool overlaps,
                const Context& context);

}  // namespace foldnorm::cuda
