// Enough of CUDA to run a kernel on a CPU. Threads take turns between barriers, so a missing barrier gives wrong sums.
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#define __global__
#define __launch_bounds__(...)
#define CUDART_INF_F INFINITY
using std::max;
using std::min;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
struct float4 { float x, y, z, w; };
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

static thread_local struct { int x, y, z; } threadIdx, blockIdx;
alignas(1024) static uchar shared[1 << 17];
static std::mutex guard;
static std::condition_variable wakes[1024];
static int turn, thread_count;

static void wait_for_turn(std::unique_lock<std::mutex>& held) {
  wakes[threadIdx.x].wait(held, [] { return turn == threadIdx.x; });
}

static void pass_turn() { wakes[turn = (turn + 1) % thread_count].notify_one(); }

static void __syncthreads() {
  std::unique_lock<std::mutex> held(guard);
  pass_turn();
  wait_for_turn(held);
}

template <class Kernel> void run(int grid_x, int grid_y, int grid_z, int threads, Kernel kernel) {
  turn = 0, thread_count = threads;
  std::vector<std::thread> all;
  for (int thread = 0; thread < threads; thread++)
    all.emplace_back([=] {
      threadIdx = {thread, 0, 0};
      { std::unique_lock<std::mutex> held(guard); wait_for_turn(held); }
      for (int block = 0; block < grid_x * grid_y * grid_z; block++) {
        blockIdx = {block % grid_x, block / grid_x % grid_y, block / grid_x / grid_y};
        if (thread == 0) memset(shared, 0xFF, sizeof shared);  // NaNs
        kernel();
        __syncthreads();
      }
      std::lock_guard<std::mutex> held(guard);
      pass_turn();
    });
  for (auto& thread : all) thread.join();
}
