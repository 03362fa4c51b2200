// Hopper's matrix products, which a group of four warps starts together and waits for later.
// The tests' emulator replaces this file too.
//
// Each warp has 16 rows of the left factor and of the sums, laid out as for `multiply_add`. The
// right factor is in shared memory, as blocks of 8 columns:
//
//     [block][half of the summed axis][column][16 bytes]
#pragma once

#include <scalar.cuh>

constexpr int kWarpgroupSize = 128;

// The shuffle tells the compiler that all lanes agree, so descriptors can stay in uniform registers.
inline int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0); }

inline void sync_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(threadIdx.x / kWarpgroupSize + 1) : "memory");
}

// Warpgroups with different roles trade registers. Each role must be one branch to the kernel's end.
template <int registers, int at_launch>
void keep_registers() {
  if constexpr (registers < at_launch) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
  if constexpr (registers > at_launch) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}

// As __syncthreads_or, which may not be called from different branches.
template <int threads>
bool any_in_block(bool vote) {
  unsigned any;
  asm volatile("{ .reg .pred vote; setp.ne.b32 vote, %1, 0; barrier.red.or.pred vote, 15, %2, vote; selp.b32 %0, 1, 0, vote; }"
               : "=r"(any) : "r"((int)vote), "n"(threads) : "memory");
  return any;
}

// A barrier in shared memory, at which some threads arrive and others wait, phase after phase.
struct Barrier {
  unsigned long long state;

  unsigned address() const { return __cvta_generic_to_shared(this); }

  void expect(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(threads) : "memory");
  }

  // Every thread arrives. If one did so for its warp, racecheck would report the others' accesses.
  void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Until that phase is over. It must be the current one or the one before.
  void wait(unsigned phase) const {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }"
                 ::"r"(address()), "r"(phase % 2) : "memory");
  }
};

// A descriptor has the address and two strides, from half to half and from block to block. All three
// count 16 bytes. The last is in a word of its own, which never changes.
struct SharedMatrix {
  unsigned low_word;

  static SharedMatrix at(const void* shared) {
    return {((unsigned)__cvta_generic_to_shared(shared) & 0x3ffff) >> 4 | 8 << 16};
  }

  SharedMatrix after_blocks(int blocks) const { return {low_word + 16 * blocks}; }
};

// Products do not see what a thread wrote to shared memory, unless it calls this before a barrier.
inline void show_shared_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Comes after the last write to the registers that products will use.
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void end_group_of_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warp's groups but the latest `pending`.
template <int pending>
void wait_for_groups_of_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

inline void wait_for_products() {
  end_group_of_products();
  wait_for_groups_of_products<0>();
}

// The compiler knows nothing of the wait, and would move a register's reads and writes across it.
template <int rows, int cols, class Word>
void pin(Word (&words)[rows][cols]) {
  UNROLL for (int i = 0; i < rows * cols; ++i) {
    if constexpr (kIsSame<Word, float>) asm volatile("" : "+f"(words[i / cols][i % cols])::"memory");
    else asm volatile("" : "+r"(words[i / cols][i % cols])::"memory");
  }
}

#define ONE_BLOCK(kind, sums) kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])
#define TWO_BLOCKS(kind, i) ONE_BLOCK(kind, sums[i]), ONE_BLOCK(kind, sums[i + 1])
#define EIGHT_BLOCKS(kind, i) \
  TWO_BLOCKS(kind, i), TWO_BLOCKS(kind, i + 2), TWO_BLOCKS(kind, i + 4), TWO_BLOCKS(kind, i + 6)

// The operands of an instruction have numbers: the sums first, then `left`, `right` and `adds`.
#define SUMS_1 "%0, %1, %2, %3"
#define SUMS_8 SUMS_1 ", %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19," \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_16 SUMS_8 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46," \
  "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define INPUTS_1 "mov.b32 low, %8; setp.ne.b32 adds, %9, 0;"
#define INPUTS_8 "mov.b32 low, %36; setp.ne.b32 adds, %37, 0;"
#define INPUTS_16 "mov.b32 low, %68; setp.ne.b32 adds, %69, 0;"
#define LEFT_1 "%4, %5, %6, %7"
#define LEFT_8 "%32, %33, %34, %35"
#define LEFT_16 "%64, %65, %66, %67"

// Starts `sums = left * right`, or `sums += left * right` if it `adds`.
#define DEFINE_START_PRODUCT(Factor, Sum, blocks, shape_and_types, signs, ...)                         \
  inline void start_product(Factor, Sum (&sums)[blocks][4], const unsigned (&left)[4],                 \
                            SharedMatrix right, bool adds) {                                           \
    asm volatile("{ .reg .pred adds; .reg .b32 low; .reg .b64 right;" INPUTS_##blocks                  \
                 "mov.b64 right, {low, 16}; wgmma.mma_async.sync.aligned." shape_and_types             \
                 "{" SUMS_##blocks "}, {" LEFT_##blocks "}, right, adds" signs "; }"                   \
                 : __VA_ARGS__                                                                         \
                 : ONE_BLOCK("r", left), "r"(right.low_word), "r"((int)adds));                         \
  }

DEFINE_START_PRODUCT(Bits, int, 1, "m64n8k256.s32.b1.b1.and.popc", "", ONE_BLOCK("+r", sums[0]))
DEFINE_START_PRODUCT(Bits, int, 8, "m64n64k256.s32.b1.b1.and.popc", "", EIGHT_BLOCKS("+r", 0))
DEFINE_START_PRODUCT(Bits, int, 16, "m64n128k256.s32.b1.b1.and.popc", "", EIGHT_BLOCKS("+r", 0), EIGHT_BLOCKS("+r", 8))
DEFINE_START_PRODUCT(Tf32, float, 8, "m64n64k8.f32.tf32.tf32", ", 1, 1", EIGHT_BLOCKS("+f", 0))
DEFINE_START_PRODUCT(Tf32, float, 16, "m64n128k8.f32.tf32.tf32", ", 1, 1", EIGHT_BLOCKS("+f", 0), EIGHT_BLOCKS("+f", 8))

// ---- Products of any width, whose instruction is spelled out by runtime/cuda/wgmma.py ------------

// A factor in shared memory, made of core matrices: 8 rows of 16 bytes, with no gaps. Those lie
// `along` the summed axis and `across` it, so many times 16 bytes apart.
template <int along, int across>
struct CoreMatrices {
  unsigned low_word;

  static CoreMatrices at(const void* shared) {
    return {((unsigned)__cvta_generic_to_shared(shared) & 0x3ffff) >> 4 | along << 16};
  }

  CoreMatrices after(int rows) const { return {low_word + rows}; }
  unsigned long long descriptor() const { return low_word | (unsigned long long)across << 32; }
};

template <int cols> struct WideProduct;

#define DEFINE_WIDE_PRODUCT(cols, instruction, as_they_are, transposed, in0, in1, in2, in3, in4, ...)   \
  template <>                                                                                           \
  struct WideProduct<cols> {                                                                            \
    template <int... strides>                                                                           \
    static void start(float* sums, CoreMatrices<strides...> left, unsigned long long right, bool adds) { \
      asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " in2 ", 0;"                                   \
                   instruction ", " in0 ", " in1 ", adds, 1, 1" as_they_are "; }"                       \
                   : __VA_ARGS__ : "l"(left.descriptor()), "l"(right), "r"((int)adds));                 \
    }                                                                                                   \
    static void start(float* sums, const unsigned (&left)[4], unsigned long long right) {               \
      asm volatile(instruction ", {" in0 ", " in1 ", " in2 ", " in3 "}, " in4 ", 1, 1, 1" transposed ";" \
                   : __VA_ARGS__ : ONE_BLOCK("r", left), "l"(right));                                   \
    }                                                                                                   \
  };

#ifdef EACH_WIDE_PRODUCT
EACH_WIDE_PRODUCT(DEFINE_WIDE_PRODUCT)
#endif

// Starts `sums += left * right`, for a thread's `cols / 2` sums. With `left` in shared memory, the 16
// bytes of both factors lie along the summed axis. With `left` in registers, a right factor of 16
// bits is transposed: its 16 bytes lie across.
template <int cols, class Left, class Right, class... Adds>
void start_product(float* sums, const Left& left, Right right, Adds... adds) {
  WideProduct<cols>::start(sums, left, right.descriptor(), adds...);
}
