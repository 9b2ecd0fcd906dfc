// Lets tests and tuning force and see the plans of calls. It is process-wide, because a backward
// pass runs on another thread than its caller.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace foldnorm::binding {

enum class Direction : std::uint8_t { forward, backward };

class PlanLog {
 public:
  static bool active() { return active_.load(std::memory_order_relaxed); }

  static void start(std::string forward, std::string backward) {
    const std::lock_guard lock(mutex_);
    forward_ = std::move(forward);
    backward_ = std::move(backward);
    active_ = true;
  }

  static std::vector<std::string> stop() {
    const std::lock_guard lock(mutex_);
    active_ = false;
    return std::exchange(plans_, {});
  }

  static std::string forced(Direction direction) {
    const std::lock_guard lock(mutex_);
    return direction == Direction::forward ? forward_ : backward_;
  }

  static void add(std::string plan) {
    const std::lock_guard lock(mutex_);
    plans_.push_back(std::move(plan));
  }

 private:
  static inline std::atomic<bool> active_;
  static inline std::mutex mutex_;
  static inline std::string forward_;
  static inline std::string backward_;
  static inline std::vector<std::string> plans_;
};

}  // namespace foldnorm::binding
