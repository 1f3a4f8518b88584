// How kernels run, and each mistake in one that the emulator is there to show.
#include <cmath>
#include <csignal>
#include <numeric>

#include "tests/gpu.h"

namespace tests {
namespace {

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr size_t WORD = sizeof(unsigned);

std::vector<unsigned> order_of_threads(Shape shape) {
  Gpu gpu;
  const size_t threads = static_cast<size_t>(shape.blocks) * shape.threads;
  const CUdeviceptr order = Gpu::allocate(threads * WORD);
  gpu.run("list_threads", shape, gpu.upload<unsigned>({0}), order);
  return gpu.download(order, threads);
}

TEST(every_thread_runs_once_and_in_order) {
  std::vector<unsigned> expected(size_t{3} * 1024);
  std::iota(expected.begin(), expected.end(), 0);
  check(order_of_threads({.blocks = 3, .threads = 1024}) == expected);
}

TEST(blocks_warps_and_lanes_can_run_in_reverse, .settings = {"REVERSE=1"}) {
  std::vector<unsigned> expected(size_t{3} * 64);
  std::iota(expected.rbegin(), expected.rend(), 0);
  check(order_of_threads({.blocks = 3, .threads = 64}) == expected);
}

unsigned handed_over(unsigned writer, bool wait) {
  Gpu gpu;
  const CUdeviceptr out = Gpu::allocate(WORD);
  gpu.run("hand_over", {.threads = 64, .shared_bytes = WORD}, out, writer, wait);
  return gpu.download(out)[0];
}

TEST(a_missing_barrier_shows_when_the_reader_runs_first) {
  check(handed_over(1, true) == 1);
  check(handed_over(1, false) == POISON_WORD);
}

TEST(the_opposite_race_shows_in_reverse, .settings = {"REVERSE=1"}) {
  check(handed_over(0, true) == 1);
  check(handed_over(0, false) == POISON_WORD);
}

TEST(shuffles_and_votes) {
  Gpu gpu;
  const CUdeviceptr out = Gpu::allocate(sizeof(uint64_t) * 64 * 4);
  gpu.run("collectives", {.threads = 64}, out);
  std::vector<uint64_t> expected;
  for (uint64_t thread = 0; thread < 64; ++thread) {
    expected.insert(expected.end(), {(thread ^ 5) << 32, thread / 32 * 32 + 3, 1, 0});
  }
  check(gpu.download<uint64_t>(out, expected.size()) == expected);
}

TEST(arithmetic_has_the_corner_cases_of_a_gpu) {
  Gpu gpu;
  const CUdeviceptr out = Gpu::allocate(10 * sizeof(float));
  gpu.run("numbers", {}, gpu.upload<float>({NAN, 1}), out);
  const std::vector<float> expected = {4, 0, 8, 0, -1, 0, 1, 1 + 0x1p-6F, 64, 2};
  std::vector<float> values = gpu.download<float>(out, expected.size());
  // The cosine is zero but for the rounding of pi.
  check(std::abs(values[5]) < 1e-15);
  values[5] = 0;
  check(values == expected);
}

TEST(arguments_are_laid_out_and_described_as_in_cuda) {
  struct alignas(16) Vector {
    unsigned words[4];
  };
  Gpu gpu;
  const CUdeviceptr out = Gpu::allocate(sizeof(uint64_t));
  gpu.run("mixed_parameters", {}, char{1}, uint64_t{20}, Vector{{0, 0, 0, 300}}, out);
  check(gpu.download<uint64_t>(out)[0] == 321);

  std::vector<size_t> layout;
  size_t offset = 0;
  size_t bytes = 0;
  CUfunction kernel = gpu.kernel("mixed_parameters");
  while (cuFuncGetParamInfo(kernel, layout.size() / 2, &offset, &bytes) == CUDA_SUCCESS) {
    layout.insert(layout.end(), {offset, bytes});
  }
  check(layout == std::vector<size_t>{0, 1, 8, 8, 16, 16, 32, 8});
}

TEST(an_old_driver_cannot_describe_arguments, .settings = {"DRIVER_VERSION=12020"},
     .dies = "cuFuncGetParamInfo does not exist") {
  size_t ignored = 0;
  cuFuncGetParamInfo(Gpu().kernel("store"), 0, &ignored, &ignored);
}

TEST(launches_keep_to_their_limits, .says = "96 threads exceed the launch bound") {
  Gpu gpu;
  const auto launch = [&](Shape shape) { return gpu.launch("barrier_for_some", shape, 0); };
  ok(launch({.threads = 64, .shared_bytes = 48 << 10}));
  check(launch({.threads = 96}) == CUDA_ERROR_INVALID_VALUE);
  check(launch({.shared_bytes = (48 << 10) + 1}) == CUDA_ERROR_INVALID_VALUE);
  check(launch({.blocks = 0}) == CUDA_ERROR_INVALID_VALUE);
  check(launch({.threads = 33}) == CUDA_ERROR_NOT_SUPPORTED);
}

int resident_blocks(Gpu& gpu, size_t shared_bytes, int threads = 64) {
  int blocks = -1;
  ok(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, gpu.kernel("barrier_for_some"), threads,
                                                 shared_bytes));
  return blocks;
}

TEST(shared_memory_or_registers_limit_occupancy) {
  Gpu gpu;
  check(resident_blocks(gpu, 48 << 10) == 4);
  // Five would fit, but for what the system takes beside each.
  check(resident_blocks(gpu, 45 << 10) == 4);
  check(resident_blocks(gpu, 0) == 8);
  check(resident_blocks(gpu, 0, 96) == 0);
}

TEST(more_shared_memory_must_be_asked_for, .says = "exceeds the function's limit") {
  Gpu gpu;
  const auto allow = [&](int bytes) {
    return cuFuncSetAttribute(gpu.kernel("barrier_for_some"),
                              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
  };
  constexpr int MOST = 227 << 10;
  const Shape shape = {.shared_bytes = MOST};
  check(gpu.launch("barrier_for_some", shape, 0) == CUDA_ERROR_INVALID_VALUE);
  check(resident_blocks(gpu, MOST) == 0);
  check(allow(MOST + 1) == CUDA_ERROR_INVALID_VALUE);
  ok(allow(MOST));
  check(resident_blocks(gpu, MOST) == 1);
  gpu.run("barrier_for_some", shape, 0);
}

// Global memory

TEST(a_guard_page_follows_an_allocation, .dies = "kernel store, block (0, 0, 0): illegal address") {
  Gpu gpu;
  gpu.run("store", {}, Gpu::allocate(64 * WORD), 64, 0);
}

TEST(a_write_short_of_the_guard_is_found, .dies = "kernel store: a write past the end") {
  Gpu gpu;
  gpu.run("store", {}, Gpu::allocate(3 * WORD), 3, 0);
}

TEST(a_write_before_an_allocation_is_found, .dies = "kernel store: a write before the start") {
  Gpu gpu;
  gpu.run("store", {}, Gpu::allocate(WORD), -1, 0);
}

TEST(a_write_through_a_stray_pointer_is_found_later, .dies = "on freeing: a write past the end") {
  Gpu gpu;
  const CUdeviceptr buffer = Gpu::allocate(WORD);
  gpu.run("store", {}, buffer + WORD, 0, 0);
  cuMemFree(buffer);
}

TEST(freed_memory_faults, .dies = "illegal address") {
  Gpu gpu;
  const CUdeviceptr freed = Gpu::allocate(WORD);
  ok(cuMemFree(freed));
  Gpu::allocate(WORD);
  gpu.run("store", {}, freed, 0, 0);
}

TEST(another_devices_memory_faults, .settings = {"DEVICES=2"}, .dies = "another device's memory") {
  const Gpu other(1);
  const CUdeviceptr foreign = Gpu::allocate(WORD);
  Gpu(0).run("store", {}, foreign, 0, 0);
}

TEST(a_vector_must_be_aligned, .dies = "misaligned access at kernels.cu:") {
  Gpu gpu;
  const CUdeviceptr buffer = Gpu::allocate(64);
  gpu.run("load_vector", {}, buffer + 8, buffer);
}

TEST(other_faults_reach_the_programs_own_handler) {
  std::signal(SIGSEGV, [](int) { std::_Exit(EXIT_SUCCESS); });
  Gpu gpu;
  const CUdeviceptr buffer = Gpu::allocate(WORD);
  gpu.run("store", {}, buffer, 0, 0);
  ok(cuMemFree(buffer));
  *static_cast<volatile unsigned*>(pointer(buffer)) = 0;
  check(false);
}

// Local variables

TEST(a_local_is_poisoned_until_written) {
  Gpu gpu;
  const CUdeviceptr out = Gpu::allocate(WORD);
  gpu.run("index_local", {}, out, 1, 1);
  check(gpu.download(out)[0] == 0xfefefefe);
}

TEST(a_local_array_has_bounds, .dies = "array index out of range") {
  Gpu gpu;
  gpu.run("index_local", {}, Gpu::allocate(WORD), 4, 1);
}

TEST(division_by_zero_faults, .dies = "integer division by zero") {
  Gpu gpu;
  gpu.run("index_local", {}, Gpu::allocate(WORD), 0, 0);
}

// Shared memory

std::vector<unsigned> swap_shared(unsigned words, int index) {
  Gpu gpu;
  const CUdeviceptr out = gpu.upload<unsigned>({0, 0});
  gpu.run("swap_shared", {.blocks = 2, .shared_bytes = words * 4}, out, index);
  return gpu.download(out, 2);
}

TEST(every_block_finds_shared_memory_poisoned) {
  check(swap_shared(3, 2) == std::vector{POISON_WORD, POISON_WORD});
}

TEST(a_guard_page_follows_shared_memory, .dies = "(0, 0, 0): shared memory out of range") {
  swap_shared(32, 32);
}

TEST(a_shared_write_short_of_the_guard_is_found,
     .dies = "swap_shared: shared memory out of range") {
  swap_shared(3, 3);
}

TEST(a_write_before_shared_memory_is_found, .dies = "swap_shared: shared memory out of range") {
  swap_shared(32, -1);
}

// Barriers and collectives

TEST(a_lane_cannot_skip_a_barrier, .dies = "thread 16 has returned") {
  Gpu().run("barrier_for_some", {.threads = 64}, 16);
}

TEST(a_warp_cannot_skip_a_barrier, .dies = "thread 32 has returned") {
  Gpu().run("barrier_for_some", {.threads = 64}, 32);
}

TEST(warps_must_meet_at_the_same_barrier, .dies = "divergent barrier") {
  Gpu().run("two_barriers", {.threads = 64});
}

TEST(a_lane_cannot_skip_a_shuffle, .dies = "divergent barrier or collective") {
  Gpu().run("shuffle_for_some", {}, 31, ALL_LANES);
}

TEST(a_mask_must_be_full, .dies = "only the full mask") {
  Gpu().run("shuffle_for_some", {}, 16, 0xffff);
}

// cp.async and ldmatrix

TEST(a_copy_poisons_its_target_and_lands_at_its_wait) {
  Gpu gpu;
  const CUdeviceptr out = Gpu::allocate(9 * WORD);
  gpu.run("staged_copies", {.shared_bytes = 48}, gpu.upload<unsigned>({7, 0, 0, 0}), out);
  constexpr unsigned X = POISON_WORD;
  check(gpu.download(out, 9) == std::vector<unsigned>{X, X, X, 7, X, X, 7, 0, X});
}

TEST(a_copy_needs_an_aligned_source, .dies = "misaligned source of cp.async") {
  Gpu gpu;
  gpu.run("staged_copies", {.shared_bytes = 48}, Gpu::allocate(64) + 8, Gpu::allocate(64));
}

TEST(a_copy_stays_in_shared_memory, .dies = "shared memory out of range at kernels.cu") {
  Gpu gpu;
  gpu.run("staged_copies", {.shared_bytes = 47}, Gpu::allocate(64), Gpu::allocate(64));
}

TEST(ldmatrix_needs_aligned_rows, .dies = "misaligned access to shared memory") {
  Gpu().run("load_rows", {.shared_bytes = 1024}, 8, true);
}

TEST(ldmatrix_stays_in_shared_memory, .dies = "shared memory out of range at kernels.cu") {
  Gpu().run("load_rows", {.shared_bytes = 512}, 16, true);
}

TEST(ldmatrix_must_wait_for_other_lanes_writes, .dies = "a __syncwarp is missing") {
  Gpu().run("load_rows", {.shared_bytes = 512}, 0, false);
}

}  // namespace
}  // namespace tests
