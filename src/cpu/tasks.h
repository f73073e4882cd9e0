// Shares numbered tasks among the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>

#include "format/kernel.h"

namespace bitroof::cpu {

// How many threads are worth waking for work that would take one thread `cost_us`.
inline int workers_for(double cost_us, const Device& device) {
  constexpr double kLeastShareUs = 8;
  return static_cast<int>(
      std::clamp(cost_us / kLeastShareUs, 1.0, static_cast<double>(device.processors)));
}

// Calls body(task, worker) for each task in [0, tasks). Calls that overlap in time have different
// workers, all below `workers`, so a worker can own scratch. Tasks go to whoever is free, because
// cores differ in speed; no result may depend on who ran what.
template <class Body>
void run_tasks(const Context& context, int workers, int64_t tasks, const Body& body) {
  struct Queue {
    const Body* body;
    int64_t tasks;
    std::atomic<int64_t> next;
  } queue{&body, tasks, 0};
  const auto drain = [](int64_t worker, int64_t end, void* closure) {
    if (worker >= end) return;
    auto& shared = *static_cast<Queue*>(closure);
    for (int64_t task = shared.next++; task < shared.tasks; task = shared.next++) {
      (*shared.body)(task, worker);
    }
  };
  if (context.parallel_for == nullptr || workers == 1 || tasks == 1) {
    drain(0, 1, &queue);
  } else {
    context.parallel_for(context.pool, std::min<int64_t>(workers, tasks), drain, &queue);
  }
}

}  // namespace bitroof::cpu
