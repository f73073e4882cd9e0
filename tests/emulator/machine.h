// A GPU on the host, enough for the mma.sync kernels. Blocks run one after another, and each thread
// is a coroutine. It is as unkind as a GPU may be, so that a missing wait or barrier shows:
//
// - A warp runs alone from one barrier to the next, and blocks differ in the order of their warps.
// - An asynchronous copy spoils its target at once, and lands only when it is waited for.
// - Shared memory starts as NaNs, and ends where the launch said.
#pragma once

#include <array>
#include <cstdint>

namespace bitroof::emulator {

using Body = void (*)(const void* const* arguments);

struct Index {
  unsigned x;
};

// Of the thread that is running.
struct Position {
  Index thread, block, threads, blocks;
};
extern Position position;

// That of the device of the launch.
int architecture();

void meet_block();

// The whole warp calls this, and each lane gets every lane's message.
using Message = std::array<uint32_t, 6>;
const std::array<Message, 32>& exchange(const Message& own);

// `address` must be a multiple of `bytes`.
void* shared_memory(uint32_t address, int bytes);

// `from` has `bytes` bytes, and zeros follow them up to `size`.
void start_copy(uint32_t to, const void* from, int bytes, int size);
void commit_copies();
void wait_for_copies(int pending_groups);

}  // namespace bitroof::emulator
