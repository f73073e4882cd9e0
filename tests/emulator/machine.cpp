#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#include "cuda/launch.h"
#include "guarded.h"

namespace bitroof::emulator {

Position position;

namespace {

constexpr unsigned kLanes = 32;
constexpr int64_t kStackBytes = 64 << 10;

enum class Stop : uint8_t { kExchange, kBarrier, kEnd };

struct Copy {
  uint32_t to;
  int size;
  int group;
  std::array<uint8_t, 16> bytes;
};

struct Thread {
  test::Guarded stack{kStackBytes};
  jmp_buf resume{};
  Stop stop = Stop::kEnd;
  int open_group = 0;
  std::deque<Copy> copies;
};

struct Machine {
  Body body = nullptr;
  const void* const* arguments = nullptr;
  int architecture = 0;
  std::vector<uint8_t> shared;
  std::deque<Thread> threads;
  Thread* running = nullptr;
  jmp_buf scheduler{};
  std::array<Message, kLanes> sent{}, delivered{};
} machine;

// A coroutine cannot throw to the test.
void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "thread %u of block %u: %s\n", position.thread.x, position.block.x, fault);
  std::abort();
}

// Contexts only make the stacks: switching them costs a system call, and these jumps do not.
void stop_at(Stop stop) {
  machine.running->stop = stop;
  if (_setjmp(machine.running->resume) == 0) _longjmp(machine.scheduler, 1);
}

void resume(unsigned thread) {
  position.thread.x = thread;
  machine.running = &machine.threads[thread];
  if (_setjmp(machine.scheduler) == 0) _longjmp(machine.running->resume, 1);
}

void run_kernels() {
  for (;;) {
    stop_at(Stop::kEnd);
    machine.body(machine.arguments);
  }
}

void add_thread() {
  machine.running = &machine.threads.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = machine.running->stack.data();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_kernels, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&context);
}

// Until its next barrier. Returns whether any lane is left.
bool run_warp(unsigned warp) {
  for (;;) {
    std::array<unsigned, 3> stops{};
    for (unsigned thread = warp * kLanes; thread < (warp + 1) * kLanes; ++thread) {
      if (machine.threads[thread].stop != Stop::kEnd) resume(thread);
      ++stops[static_cast<size_t>(machine.threads[thread].stop)];
    }
    const auto [exchanging, meeting, ended] = stops;
    if (exchanging == 0) return meeting > 0;
    require(exchanging == kLanes, "only some lanes reached an instruction of the whole warp");
    machine.delivered = machine.sent;
  }
}

void run_block() {
  std::ranges::fill(machine.shared, test::Guarded::kFill);
  for (unsigned index = 0; index < position.threads.x; ++index) {
    machine.threads[index].stop = Stop::kBarrier;
    machine.threads[index].copies.clear();
  }
  const unsigned warps = position.threads.x / kLanes;
  for (bool running = true; running;) {
    running = false;
    for (unsigned warp = 0; warp < warps; ++warp)
      running |= run_warp(position.block.x % 2 == 0 ? warp : warps - 1 - warp);
  }
}

}  // namespace

int architecture() { return machine.architecture; }

void meet_block() { stop_at(Stop::kBarrier); }

const std::array<Message, kLanes>& exchange(const Message& own) {
  machine.sent[position.thread.x % kLanes] = own;
  stop_at(Stop::kExchange);
  return machine.delivered;
}

void* shared_memory(uint32_t address, int bytes) {
  require(address % bytes == 0, "a misaligned address in shared memory");
  require(uint64_t{address} + bytes <= machine.shared.size(), "an address past shared memory");
  return &machine.shared[address];
}

void start_copy(uint32_t to, const void* from, int bytes, int size) {
  require(is_aligned(from, size), "a copy from a misaligned address");
  Copy copy{to, size, machine.running->open_group, {}};
  std::memcpy(copy.bytes.data(), from, bytes);
  std::memset(shared_memory(to, size), test::Guarded::kFill, size);
  machine.running->copies.push_back(copy);
}

void commit_copies() { ++machine.running->open_group; }

void wait_for_copies(int pending_groups) {
  std::deque<Copy>& copies = machine.running->copies;
  for (; !copies.empty() && copies.front().group < machine.running->open_group - pending_groups;
       copies.pop_front()) {
    const Copy& copy = copies.front();
    std::memcpy(shared_memory(copy.to, copy.size), copy.bytes.data(), copy.size);
  }
}

}  // namespace bitroof::emulator

namespace bitroof::cuda {

Status launch_untyped(Entry& entry, const LaunchShape& shape, const Device& device,
                      const Context& /*context*/, std::initializer_list<const void*> arguments) {
  using namespace emulator;
  if (shape.cluster != 1 || shape.shared_bytes > device.block_shared_bytes)
    return fail(BITROOF_DEVICE_ERROR, "the launch asks for more than the device has");
  machine.body = *static_cast<const Body*>(entry.function);
  machine.arguments = arguments.begin();
  machine.architecture = device.architecture;
  machine.shared.resize(shape.shared_bytes);
  while (std::ssize(machine.threads) < shape.threads) add_thread();
  position.threads.x = shape.threads;
  position.blocks.x = shape.blocks;
  for (position.block.x = 0; position.block.x < position.blocks.x; ++position.block.x) run_block();
  return BITROOF_OK;
}

}  // namespace bitroof::cuda
